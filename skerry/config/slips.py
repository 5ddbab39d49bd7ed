"""Values that TOML and pydantic let pass, but that nobody means. Each check raises ValueError."""

from collections.abc import Iterator
from typing import Any

from skerry.config.parsing import is_broken_text
from skerry.config.paths import LITERAL_TABLES

Place = tuple[Any, ...]

_ESCAPES = {"\b": r"\b", "\f": r"\f"}  # as in \boxed, \frac and a regular expression's word boundary
_LARGEST = 2**63 - 1
# This many of something are made before the first step.
_LARGEST_COUNT = 100_000
_COUNTS = {"group_size", "groups_per_step", "max_policy_age", "reward_workers", "eval.samples"}


def require_no_lost_backslash(values: dict[str, Any]) -> None:
    for place, value in _leaves(values):
        for character, escape in _ESCAPES.items() if isinstance(value, str) else ():
            if character in value:
                raise ValueError(
                    f"{_dotted(place)} has {escape} between double quotes, where TOML reads it as a control "
                    "character; use single quotes, or double each backslash"
                )


def require_whole_text(values: dict[str, Any]) -> None:
    for place, value in _leaves(values):
        if is_broken_text(f"{_dotted(place)} {value}"):
            raise ValueError(f"{ascii(_dotted(place))[1:-1]} is not UTF-8 text")


def require_sensible_numbers(written: dict[str, Any], validated: dict[str, Any]) -> None:
    flags = {place: value for place, value in _leaves(written) if isinstance(value, bool)}
    for place, value in _leaves(validated):
        if type(value) not in (int, float):
            continue
        key = _dotted(place)
        if place in flags:
            raise ValueError(f"{key} must be a number, not {str(flags[place]).lower()}")
        is_only_passed_on = {"seed", "seeds", *LITERAL_TABLES}.intersection(place)
        largest = _LARGEST_COUNT if key in _COUNTS else _LARGEST
        if isinstance(value, int) and abs(value) > largest and not is_only_passed_on:
            raise ValueError(f"{key} may be at most {largest:,}")


def _leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(value, dict | list | tuple) and value:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*place, key))
    else:
        yield place, value


def _dotted(place: Place) -> str:
    return ".".join(map(str, place))
