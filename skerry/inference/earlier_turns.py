"""The keys and values of finished turns, kept so that the next turn computes only what is new."""

from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from skerry.inference.cache import cache_shape
from skerry.model.attention import Attention, Layer, TreeAttention
from skerry.model.policy import Policy
from skerry.model.tree import Ids, PrefixTree, shared_length


class EarlierTurns:
    """A pool with a slot for each distinct prefix. It belongs to one version of the weights."""

    def __init__(self, policy: Policy, capacity: int) -> None:
        self._policy, self._capacity = policy, capacity
        self._slots: dict[Ids, np.ndarray] = {}  # of each kept sequence's tokens, the oldest sequence first
        self._sorted: list[Ids] = []
        self._free: np.ndarray | None = None

    def unseen(self, prompt: Ids) -> Ids:
        """The tokens still to be computed, behind a stand-in for the rest that only like prompts share."""
        slots = self._find(prompt[:-1])
        return (-1 - int(slots[-1]), *prompt[len(slots) :]) if len(slots) else prompt

    def last_states(
        self, tree: PrefixTree, prompts: Sequence[Ids], observed: Callable[[Attention], Attention]
    ) -> Tensor:
        """The hidden state [prompts, hidden] after each of the tree's prompts.

        The attention that `observed` wraps gets the keys and values of all nodes, kept or computed.
        """
        policy, last = self._policy, [path[-1] for path in tree.paths]
        slots = np.full(len(tree.ids), -1)
        for prompt, path in zip(prompts, tree.paths, strict=True):
            found = self._find(prompt)
            slots[path[: len(found)]] = found
        slots[last] = -1
        fresh = np.flatnonzero(slots < 0)
        attention = observed(TreeAttention(tree, policy.device, policy.dtype, fresh))
        sources, places = (torch.from_numpy(array).to(policy.device) for array in (slots.clip(0), fresh))

        def with_kept(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = self._pool[layer.number].index_select(1, sources)
            return attention(
                layer, query, keys.index_copy_(0, places, key), values.index_copy_(0, places, value)
            )

        states = policy.hidden_states(
            [tree.ids[node] for node in fresh],
            [tree.positions[node] for node in fresh],
            with_kept if len(fresh) < len(slots) else attention,
        )
        return states[np.searchsorted(fresh, last).tolist()]

    def keep(self, ids: Ids, read: Callable[[int], Tensor]) -> None:
        """`read(start)` gives the keys and values from that token on: [layers, 2, kv heads, tokens, size]."""
        if len(ids) > self._capacity or ids in self._slots:
            return
        free = np.arange(self._capacity) if self._free is None else self._free
        while len(ids) - len(found := self._find(ids)) > len(free):
            free = self._drop_oldest()
        new, self._free = np.split(free, [len(ids) - len(found)])
        self._pool[:, :, torch.from_numpy(new).to(self._policy.device)] = read(len(found)).transpose(2, 3)
        self._slots[ids] = np.concatenate([found, new])
        insort(self._sorted, ids)

    @cached_property
    def _pool(self) -> Tensor:
        """[layers, 2, slots, kv heads, size]. A run of single turns never allocates it."""
        policy = self._policy
        layers, heads, size = cache_shape(policy.module.config)
        return torch.empty(layers, 2, self._capacity, heads, size, device=policy.device, dtype=policy.dtype)

    def _find(self, ids: Ids) -> np.ndarray:
        """The slots of the longest kept prefix, which is shared with one of its neighbours in order."""
        place = bisect_left(self._sorted, ids)
        neighbours = self._sorted[max(0, place - 1) : place + 1]
        found = [self._slots[other][: shared_length(ids, other)] for other in neighbours]
        return max(found, key=len, default=np.empty(0, np.int64))

    def _drop_oldest(self) -> np.ndarray:
        """Forget a quarter of the sequences. Returns the slots that none of the others uses."""
        self._slots = dict(list(self._slots.items())[len(self._slots) // 4 + 1 :])
        self._sorted = sorted(self._slots)
        is_free = np.ones(self._capacity, bool)
        for slots in self._slots.values():
            is_free[slots] = False
        return np.flatnonzero(is_free)
