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


def data_format(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def anchor_paths(values: dict[str, Any], folders: Sequence[Path]) -> None:
    """Resolve each relative path in the first folder that has it. Malformed values are left to the schema."""

    def existing(name: str) -> str | None:
        paths = (folder / Path(name).expanduser() for folder in folders)
        return next((os.path.normpath(path) for path in paths if path.exists()), None)

    def absolute(name: str) -> str:
        return name if "://" in name else existing(name) or str(folders[0] / Path(name).expanduser())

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
            is_free_form = key in FREE_FORM_TABLES or key in ("columns", "tags", "job_variables")
            return (
                value if is_free_form else {name: anchor(item, name, value) for name, item in value.items()}
            )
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
