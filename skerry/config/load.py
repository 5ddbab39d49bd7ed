"""From a file, `SKERRY_*` variables and `--set` to a validated config."""

import json
import os
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource

from skerry.config.messages import explain, unknown_key
from skerry.config.paths import FREE_FORM_TABLES, anchor_paths
from skerry.config.remote import anchor_on_s3, fetch_code
from skerry.config.schema import Config
from skerry.errors import UserError, describe
from skerry.storage.location import Location

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any] | None

RECIPES = Path(__file__).parents[1] / "configs"


def load_config(source: ConfigSource, overrides: Overrides = None) -> Config:
    """Merge defaults < file < variables < overrides. Every path in the result is absolute."""
    if isinstance(source, Mapping):
        values, folder, label = _plain(source), Path.cwd(), "config"
    else:
        file = _find_file(label := os.fspath(source).strip())
        values, folder = _read_file(file), Path.cwd() if file.is_remote else Path(file.parent)
        values.setdefault("name", Path(file.name).stem)
        if file.is_remote:
            anchor_on_s3(values, file.parent)
    anchor_paths(values, [folder])
    for key, value in [*_variables(), *parse_overrides(overrides)]:
        _assign(values, key, value)
    anchor_paths(values, [Path.cwd(), folder])
    try:
        return Config.model_validate(fetch_code(values))
    except ValidationError as error:
        raise UserError(f"{label}: {explain(error, values)}") from None


def _find_file(name: str) -> Location:
    recipes = {path.stem: path for path in sorted(RECIPES.glob("*.toml"))}
    if "://" in name or Path(name).expanduser().is_file():
        return Location(name)
    if name not in recipes:
        raise UserError(f"{name} is neither a config file nor a recipe ({', '.join(recipes)})")
    return Location(recipes[name])


def _read_file(file: Location) -> dict[str, Any]:
    """TOML, or the JSON that `skerry deploy` uploads."""
    kind, parse = ("JSON", json.loads) if file.name.endswith(".json") else ("TOML", tomllib.loads)
    try:
        return dict(parse(TextIOWrapper(BytesIO(file.read_bytes()), encoding="utf-8-sig").read()))
    except FileNotFoundError:
        raise UserError(f"the config {file} does not exist") from None
    except ConnectionError:  # an outage, which may pass
        raise
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, TypeError, ValueError) as error:
        raise UserError(f"{file} cannot be read as {kind} ({describe(error)})") from None


def _variables() -> Iterator[tuple[str, Any]]:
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
        yield from _plain(overrides).items()
        return
    for item in [overrides] if isinstance(overrides, str) else overrides or ():
        key, equals, text = item.partition("=")
        if not equals or not key.strip():
            raise UserError(f"--set needs KEY=VALUE, but got {item!r}")
        yield key.strip(), _parse(key, text)


def _parse(key: str, text: str) -> Any:
    """Scalars stay text for the schema to convert, so `name=1e3` is not turned into 1000.0."""
    if text == "null":
        return None
    if text.startswith(("[", "{", '"', "'")) or FREE_FORM_TABLES & set(key.split(".")):
        try:
            return tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")["value"]
        except tomllib.TOMLDecodeError:
            pass
    return text


def _plain(value: Any) -> Any:
    """A deep copy made of the types that TOML has."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key, in which a list's item is picked by index or name. None restores the default."""
    node: Any = values
    parts = key.split(".")
    for depth, part in enumerate(parts):
        place: Any = _list_index(node, part, key) if isinstance(node, list) else part
        current = node[place] if isinstance(node, list) else node.get(place)
        if depth < len(parts) - 1:
            if parts[depth - 1] in ("rewards", "filters") and isinstance(current, str):
                current = {"function": current}
            if parts[depth - 1] == "members" and isinstance(current, str):
                current = {"name": current}
            node[place] = node = current if isinstance(current, dict | list) else {}
        elif isinstance(value, dict) and isinstance(current, dict) and "type" not in value:
            for inner, item in value.items():
                _assign(current, inner, item)
        elif value is not None:
            node[place] = value
        elif current is not None:
            del node[place]


def _list_index(items: list[Any], part: str, key: str) -> int:
    names = [str(i.get("name", i.get("function")) if isinstance(i, dict) else i) for i in items]
    names = [name.rpartition(":")[2] for name in names]
    if part in names:
        return names.index(part)
    if part.isdecimal() and int(part) < len(items):
        return int(part)
    raise UserError(f"{key}: {part!r} is not an index or a name in that list ({', '.join(names)})")
