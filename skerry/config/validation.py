"""Checks and defaults that the run's table and an env's both use."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator


def _check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.=+-]{0,99}", name):
        rule = "use up to 100 letters, digits and . _ - = +, starting with a letter or digit"
        raise ValueError(f"{rule}, not {name[:110]!r}")
    return name


Name = Annotated[str, AfterValidator(_check_name)]


def require_distinct(names: list[str], what: str) -> None:
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"two {what} are named {min(repeated)!r}; give each its own `name`")


def with_default(values: Any, table: str, key: str, default: object) -> Any:
    if isinstance(values, dict) and isinstance(values.get(table), dict):
        return values | {table: {key: default} | values[table]}
    return values


def type_of(table: Any) -> Any:
    return table.get("type") if isinstance(table, dict) else getattr(table, "type", None)
