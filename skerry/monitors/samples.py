"""The samples that monitors show."""

import json
import math
from collections.abc import Sequence
from typing import Any, TypeVar

from skerry.episodes import readable

T = TypeVar("T")

_COLUMNS = ["prompt", "completion", "reward", "advantage", "truncated", "env", "step"]


def sample_items(items: Sequence[T], count: int) -> list[T]:
    """Up to `count` items, evenly spread, so that every env and most groups are among them."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def sample_table(episodes: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    rows = list(map(shown_episode, episodes))
    columns = list(dict.fromkeys(column for row in rows for column in row))
    data = [[_finite(row.get(column)) for column in columns] for row in rows]
    return {"columns": columns, "data": data} if rows else None


def shown_episode(row: dict[str, Any]) -> dict[str, Any]:
    named = {f"{kind}/{name}": v for kind in ("scores", "errors", "extras") for name, v in row[kind].items()}
    return {column: row[column] for column in _COLUMNS} | _conversation(row) | named


def _finite(value: Any) -> Any:
    """JSON has no NaN, and a browser refuses a whole table for one."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _conversation(row: dict[str, Any]) -> dict[str, Any]:
    """Nothing for a single turn, nor for a row that was written before there were others."""
    if not row.get("messages"):
        return {}
    shown = {
        column: row[column]
        for column in ("draw", "index", "agent", "turns", "ending")
        if row[column] is not None
    }
    return {"conversation": readable(json.loads(row["messages"])), **shown}
