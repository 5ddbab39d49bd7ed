"""How large and how deep a config and a row of data may be. The limits lie far above real use."""

from collections.abc import Mapping
from typing import Any

ROW_CHARACTERS = 50_000_000
CONFIG_CHARACTERS = 5_000_000
DEPTH = 100
DIGITS = 4300  # Python's own limit for turning a number into text, which takes quadratic time

TOO_DEEP = f"lists and tables are nested more than {DEPTH} deep"
TOO_MANY_DIGITS = f"a whole number has more than {DIGITS:,} digits; put it in quotes"

_LARGEST = 10**DIGITS - 1
_LISTS = (list, tuple)
_NESTING = (dict, *_LISTS, Mapping)  # dict is first only for speed


def require_within(value: Any, characters: int) -> None:
    """Raises ValueError. What passes can be walked recursively, and shown in a message."""
    if (size := _size(value, 1)) > characters:
        raise ValueError(f"its values hold {size:,} characters, and the limit is {characters:,}")


def _size(value: Any, depth: int) -> int:
    if isinstance(value, _NESTING):
        if depth > DEPTH:
            raise ValueError(TOO_DEEP)
        size = 0
        for item in value if isinstance(value, _LISTS) else value.values():
            size += len(item) if isinstance(item, str) else _size(item, depth + 1)
        return size
    if isinstance(value, int) and abs(value) > _LARGEST:
        raise ValueError(TOO_MANY_DIGITS)
    return len(value) if isinstance(value, str | bytes) else 1
