"""Token sequences merged into a prefix tree."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

Ids = tuple[int, ...]

_PASS_COST = 40  # in nodes: each forward pass reads all the weights, however few its tokens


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


def most_nodes(max_nodes: int, common: np.ndarray | int) -> np.ndarray:
    """The size allowed to a tree whose sequences all start with the same `common` tokens.

    Under `max_nodes` alone, a long prompt would leave no room, and run again for each of its completions.
    """
    return np.maximum(max_nodes, common + np.minimum(common, max_nodes))


def split_into_trees(sequences: Sequence[Ids], max_nodes: int) -> list[list[int]]:
    """Indices of `sequences`, cut where the least work is repeated into trees within `most_nodes`.

    A sequence longer than that is a tree by itself.
    """
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    distinct = {ids: list(indices) for ids, indices in groupby(order, sequences.__getitem__)}
    shared = np.array([shared_length(a, b) for a, b in zip([(), *distinct], distinct, strict=False)], int)
    before = np.cumsum([0, *(list(map(len, distinct)) - shared)])  # nodes that the earlier ones add
    # The least cost of the sequences from each one on, and where the first of their trees then ends.
    costs, ends = np.zeros(len(distinct) + 1, int), [0] * len(distinct)
    for first in reversed(range(len(distinct))):
        limit = np.searchsorted(before, before[first + 1] + max_nodes, "right")
        nodes = shared[first] + before[first + 2 : limit] - before[first]
        fits = nodes <= most_nodes(max_nodes, np.minimum.accumulate(shared[first + 1 : limit - 1]))
        choices = np.append(first + 1, first + 2 + np.flatnonzero(fits))
        ends[first] = end = choices[costs[choices].argmin()]
        costs[first] = shared[first] + _PASS_COST + costs[end]
    members, parts, first = list(distinct.values()), [], 0
    while first < len(members):
        parts.append([index for indices in members[first : ends[first]] for index in indices])
        first = ends[first]
    return parts
