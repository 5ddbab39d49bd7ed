"""Choosing the samples that monitors show."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def sample_items(items: Sequence[T], count: int) -> list[T]:
    """Up to `count` items, evenly spread, so that every env and most groups are among them."""
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]
