"""From a file, `SKERRY_*` variables and `--set` to a validated config."""

import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from skerry.config.limits import CONFIG_CHARACTERS, require_within
from skerry.config.messages import explain
from skerry.config.overrides import Overrides, assign, parse_overrides, plain_values, variables
from skerry.config.parsing import JSON, decode, parse_toml, parser_problem
from skerry.config.paths import anchor_paths, from_home
from skerry.config.remote import anchor_on_s3, fetch_code
from skerry.config.schema import Config
from skerry.config.slips import require_no_lost_backslash, require_sensible_numbers, require_whole_text
from skerry.errors import UserError, describe
from skerry.storage.location import Location

__all__ = ["RECIPES", "ConfigSource", "Overrides", "load_config", "parse_overrides"]

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

RECIPES = Path(__file__).parents[1] / "configs"


def load_config(source: ConfigSource, overrides: Overrides = None) -> Config:
    """Merge defaults < file < variables < overrides. Every path in the result is absolute."""
    if isinstance(source, Mapping):
        values, folder, label = plain_values(source, "config"), Path.cwd(), "config"
    else:
        file = _find_file(label := os.fspath(source).strip())
        values, folder = _read_file(file), Path.cwd() if file.is_remote else Path(file.parent)
        values.setdefault("name", _run_name(Path(file.name).stem))
        if file.is_remote:
            anchor_on_s3(values, file.parent)
    anchor_paths(values, [folder])
    for key, value in [*variables(), *parse_overrides(overrides)]:
        assign(values, key, value)
    values = plain_values(values, label)  # the limits also hold for the whole
    anchor_paths(values, [Path.cwd(), folder])
    fetched = fetch_code(values)
    try:
        require_whole_text(values)
        config = Config.model_validate(fetched)
        require_sensible_numbers(values, config.model_dump(exclude_unset=True))
    except ValidationError as error:
        raise UserError(f"{label}: {explain(error, values)}") from None
    except ValueError as error:
        raise UserError(f"{label}: {error}") from None
    return config


def _find_file(name: str) -> Location:
    recipes = {path.stem: path for path in sorted(RECIPES.glob("*.toml"))}
    if "://" in name:
        return Location(name)
    if os.path.isfile(path := from_home(name).absolute()):  # noqa: PTH113, as Path raises for a long name
        return Location(path)
    if name not in recipes:
        raise UserError(f"{name} is neither a config file nor a recipe ({', '.join(recipes)})")
    return Location(recipes[name])


def _run_name(stem: str) -> str:
    """`words (1)`, as a browser names a second download, gives `words-1`."""
    return "-".join(re.findall(r"\w[\w.=+-]*", unicodedata.normalize("NFC", stem)))


def _read_file(file: Location) -> dict[str, Any]:
    """TOML, or the JSON that `skerry deploy` uploads."""
    try:
        if (size := file.size()) > CONFIG_CHARACTERS:
            raise UserError(f"{file} has {size:,} bytes, and a config may have {CONFIG_CHARACTERS:,}")
        text = decode(file.read_bytes(), str(file))
    except FileNotFoundError:
        raise UserError(f"the config {file} does not exist") from None
    except ConnectionError:  # an outage, which may pass
        raise
    except OSError as error:
        raise UserError(f"{file} cannot be read ({describe(error)})") from None
    kind = "JSON" if file.name.lower().endswith(".json") else "TOML"
    try:
        values = JSON.decode(text) if kind == "JSON" else parse_toml(text)
        require_within(values, CONFIG_CHARACTERS)
        if not isinstance(values, dict):
            raise ValueError("it is not an object of settings")
        if kind == "TOML":
            require_no_lost_backslash(values)
    except (RecursionError, ValueError) as error:
        raise UserError(f"{file} cannot be read as {kind}: {parser_problem(error, text)}") from None
    return values
