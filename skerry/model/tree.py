"""Token sequences merged into a prefix tree."""

from collections.abc import Sequence
from math import ceil

import numpy as np

Ids = tuple[int, ...]


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class PrefixTree:
    """One node for each distinct prefix, in depth-first order.

    That merges a system prompt across groups, a prompt within its group, and completions for as long as
    they agree. Node `i` descends from node `j` exactly when `j <= i < ends[j]`.
    """

    def __init__(self, sequences: Sequence[Ids]) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.paths = [np.empty(0, np.int64)] * len(sequences)  # the nodes of each sequence
        ends = np.empty(sum(map(len, sequences)), np.int64)
        path = np.empty(0, np.int64)
        previous: Ids = ()
        for index in sorted(range(len(sequences)), key=sequences.__getitem__):
            sequence, start = sequences[index], len(self.ids)
            shared = shared_length(previous, sequence)
            ends[path[shared:]] = start
            self.ids += sequence[shared:]
            self.positions += range(shared, len(sequence))
            self.paths[index] = path = np.concatenate([path[:shared], np.arange(start, len(self.ids))])
            previous = sequence
        ends[path] = len(self.ids)
        self.ends = ends[: len(self.ids)]


def split_into_trees(sequences: Sequence[Ids], max_nodes: int) -> list[list[int]]:
    """Indices of `sequences`, in parts of like size whose trees have at most `max_nodes` nodes.

    A sequence longer than that is a part by itself.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    ordered = [sequences[index] for index in order]
    added = [len(b) - shared_length(a, b) for a, b in zip([(), *ordered], ordered, strict=False)]
    parts: list[list[int]] = []
    left, size, target = sum(added), 0, 0.0
    for index, new in zip(order, added, strict=True):
        if not parts or (new and (size >= target or size + new > max_nodes)):
            parts.append([])
            size = len(sequences[index]) - new  # a new tree repeats the prefix that it shared
            target = (left + size) / ceil((left + size) / max_nodes)
        parts[-1].append(index)
        size += new
        left -= new
    return parts
