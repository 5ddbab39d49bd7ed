"""`SKERRY_*` variables and `--set`: reading them, and setting their keys among a config's raw values."""

import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from pydantic_settings import BaseSettings, EnvSettingsSource

from skerry.config.limits import CONFIG_CHARACTERS, DEPTH, TOO_DEEP, require_within
from skerry.config.messages import unknown_key
from skerry.config.parsing import parse_toml, parser_problem
from skerry.config.paths import FREE_FORM_TABLES, LITERAL_TABLES
from skerry.config.schema import Config
from skerry.config.slips import require_no_lost_backslash
from skerry.errors import UserError

Overrides = Sequence[str] | Mapping[str, Any] | None

# In these tables and lists, a bare text stands for a table with this one key.
_SHORTHANDS = {"rewards": "function", "filters": "function", "members": "name", "environment": "import_path"}


def variables() -> Iterator[tuple[str, Any]]:
    """`SKERRY_OPTIMIZER__LR` is `optimizer.lr`. Names unlike any key belong to others, such as Kubernetes."""
    for name, text in sorted(EnvSettingsSource(BaseSettings, env_ignore_empty=True).env_vars.items()):
        if name.startswith("skerry_") and text is not None:
            key = name.removeprefix("skerry_").replace("__", ".")
            section = key.partition(".")[0]
            if section in Config.model_fields:
                yield key, _parse(key, text)
            elif key != "home" and (
                section.partition("_")[0] in Config.model_fields
                or get_close_matches(section, Config.model_fields, cutoff=0.8)
            ):
                problem = unknown_key(section, list(Config.model_fields))
                raise UserError(f"{name.upper()}: {problem} Nested keys are joined by two underscores.")


def parse_overrides(overrides: Overrides) -> Iterator[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        yield from plain_values(overrides, "overrides").items()
        return
    for item in [overrides] if isinstance(overrides, str) else overrides or ():
        key, equals, text = item.partition("=")
        if not equals or not key.strip():
            raise UserError(f"--set needs KEY=VALUE, but got {item!r}")
        yield key.strip(), _parse(key.strip(), text)


def _parse(key: str, text: str) -> Any:
    """Scalars stay text for the schema to convert, so `name=1e3` is not turned into 1000.0."""
    if text == "null":
        return None
    if not (text.startswith(("[", "{", '"', "'")) or FREE_FORM_TABLES & set(key.split("."))):
        return text
    try:
        value, *further_lines = parse_toml(
            f"value = {text.lower() if text in ('True', 'False') else text}"
        ).values()
        if further_lines:
            return text
        require_within(value, CONFIG_CHARACTERS)
        require_no_lost_backslash({"the value": value})
    except tomllib.TOMLDecodeError:
        return text
    except (RecursionError, ValueError) as error:
        raise UserError(f"{key}: {parser_problem(error)}") from None
    return value


def plain_values(values: Mapping[str, Any], label: str) -> dict[str, Any]:
    """A deep copy made of the types that TOML has."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            for key in value:
                if not isinstance(key, str):
                    raise ValueError(f"a key must be text, not {key!r}")
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    try:
        require_within(values, CONFIG_CHARACTERS)
        return dict(plain(values))
    except ValueError as error:
        raise UserError(f"{label}: {error}") from None


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key, in which a list's item is picked by index or name. None restores the default."""
    if key.count(".") >= DEPTH:
        raise UserError(f"{key[:60]}...: {TOO_DEEP}")
    _assign(values, key.split("."), value, [])


def _assign(node: Any, parts: list[str], value: Any, above: list[str]) -> None:
    part, *below = parts
    place: Any = _list_index(node, part, ".".join([*above, *parts])) if isinstance(node, list) else part
    path = [*above, str(place)]
    current = node[place] if isinstance(node, list) else node.get(place)
    is_literal = not LITERAL_TABLES.isdisjoint(path)
    if below:
        holder = above[-1] if isinstance(node, list) else part
        if isinstance(current, str) and holder in _SHORTHANDS and not is_literal:
            current = {_SHORTHANDS[holder]: current}
        if not isinstance(current, dict | list):
            if value is None:  # an empty table is not the default: `lora = {}` switches LoRA on
                return
            current = {}
        node[place] = current
        _assign(current, below, value, path)
    elif isinstance(value, dict) and isinstance(current, dict) and "type" not in value:
        for inner, item in value.items():
            _assign(current, [inner] if is_literal else inner.split(".", DEPTH), item, path)
    elif value is not None:
        node[place] = value
    elif current is not None:
        del node[place]


def _list_index(items: list[Any], part: str, key: str) -> int:
    names = [str(i.get("name", i.get("function")) if isinstance(i, dict) else i) for i in items]
    names = [name.rpartition(":")[2] for name in names]
    if part in names:
        return names.index(part)
    if part in map(str, range(len(items))):
        return int(part)
    raise UserError(f"{key}: {part!r} is not an index or a name in that list ({', '.join(names)})")
