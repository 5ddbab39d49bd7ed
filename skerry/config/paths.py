"""Making the paths in raw config values absolute."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from skerry.config.built_ins import FUNCTION_MODULES
from skerry.config.references import CODE_KEYS

DATA_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
FREE_FORM_TABLES = {"args", "template_kwargs"}
# The user chooses their keys, so a key means nothing to skerry, and nor does a dot in it.
LITERAL_TABLES = {*FREE_FORM_TABLES, "columns", "tags", "job_variables"}


def data_format(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def from_home(name: str) -> Path:
    """A name such as `~tasks.csv`, in which `~` stands before no user, stays as it is."""
    try:
        return Path(name).expanduser()
    except (RuntimeError, ValueError):
        return Path(name)


def anchor_paths(values: dict[str, Any], folders: Sequence[Path]) -> None:
    """Resolve each relative path in the first folder that has it. Malformed values are left to the schema."""

    def existing(name: str) -> str | None:
        paths = (folder / from_home(name) for folder in folders)
        # Not Path.exists, which raises for a name that is too long or a folder that may not be read.
        return next(map(os.path.normpath, filter(os.path.exists, paths)), None)

    def absolute(name: str) -> str:
        return name if "://" in name else existing(name) or str(folders[0] / from_home(name))

    def data(name: str) -> str | dict[str, str]:
        is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and data_format(name) not in DATA_FORMATS
        return {"hub": name} if is_hub_name and not existing(name) else absolute(name)

    def code(reference: str) -> str:
        if ":" not in reference:
            return reference
        where, _, name = reference.rpartition(":")
        if where in FUNCTION_MODULES:
            return name
        if where.endswith(".py"):
            return f"{absolute(where)}:{name}"
        return f"{existing(where.replace('.', '/') + '.py') or where}:{name}"

    def anchor(value: Any, key: str, table: dict[str, Any]) -> Any:
        if isinstance(value, dict):
            return value if key in LITERAL_TABLES else {k: anchor(v, k, value) for k, v in value.items()}
        if isinstance(value, list):
            return [anchor(item, key, table) for item in value]
        if not isinstance(value, str) or not value:
            return value
        if key in ("data", "eval_data"):
            return data(value)
        if key in CODE_KEYS:
            return code(value)
        if key == "model" and "base_url" not in table:
            return existing(value) or value
        if key in ("publish_folder", "key_file") or (key == "executable" and "/" in value):
            return absolute(value)
        return value

    values.update(anchor(values, "", values))
