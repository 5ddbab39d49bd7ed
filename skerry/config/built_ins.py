"""Turning an import path that points at a built-in into that built-in's name."""

import re
from typing import Any, get_args

from skerry.config.learning import AlgorithmConfig, LossConfig

FUNCTION_MODULES = {"skerry.rewards", "skerry.envs.filters", "skerry.envs.secrlenv.evidence"}

_NAMES = {
    table: {kind.model_fields["type"].default for kind in get_args(get_args(union)[0])} - {"custom"}
    for table, union in [("algorithm", AlgorithmConfig), ("loss", LossConfig)]
}


def with_built_in_named(values: Any, table: str, package: str) -> Any:
    """`{ type = "custom", import_path = "skerry.algorithms:MaxRl" }` is `{ type = "max_rl" }`."""
    settings = values.get(table) if isinstance(values, dict) else None
    if not (isinstance(settings, dict) and isinstance(settings.get("args", {}), dict)):
        return values
    module, _, name = str(settings.get("import_path")).rpartition(":")
    name = re.sub("(?<=.)([A-Z])", r"_\1", name).lower()
    if (
        settings.get("type") != "custom"
        or name not in _NAMES[table]
        or module not in (package, f"{package}.{name}")
    ):
        return values
    others = {key: value for key, value in settings.items() if key not in ("import_path", "args")}
    return values | {table: others | settings.get("args", {}) | {"type": name}}
