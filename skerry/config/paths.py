"""Making the paths in raw config values absolute."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

DATA_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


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

    def code(reference: Any) -> Any:
        if isinstance(reference, dict) and "function" in reference:
            return reference | {"function": code(reference["function"])}
        if not isinstance(reference, str) or ":" not in reference:
            return reference
        where, _, name = reference.rpartition(":")
        if where == "skerry.rewards":
            return name
        if where.endswith(".py"):
            return f"{absolute(where)}:{name}"
        return f"{existing(where.replace('.', '/') + '.py') or where}:{name}"

    if isinstance(model := values.get("model"), str) and model:
        values["model"] = existing(model) or model
    envs = values.get("envs")
    for env in envs if isinstance(envs, list) else []:
        for key, value in env.items() if isinstance(env, dict) else []:
            if key in ("data", "eval_data") and isinstance(value, str):
                env[key] = data(value)
            elif key in ("rewards", "filters") and isinstance(value, list):
                env[key] = [code(item) for item in value]
