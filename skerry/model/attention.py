"""Attention over a prefix tree, plugged into transformers' attention interface."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from skerry.model.tree import PrefixTree

IMPLEMENTATION = "skerry"


class Layer(NamedTuple):
    """What a model says about the attention of one of its layers."""

    number: int
    scale: float
    window: int | None
    softcap: float | None


class Attention(Protocol):
    """Decides which keys each token of a forward pass sees."""

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """query [tokens, heads, dim], key and value [tokens, kv heads, dim] -> [tokens, heads, dim]."""


def _delegate(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    skerry_attention: Attention,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer = Layer(module.layer_idx, scaling, sliding_window, softcap)  # type: ignore[arg-type]
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return skerry_attention(layer, query, key, value).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _delegate)


def soft_cap(values: Tensor, cap: float | None) -> Tensor:
    return values if cap is None else torch.tanh(values / cap) * cap


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


class TreeAttention:
    """Each node sees its ancestors and itself.

    Queries go in blocks of consecutive nodes. In depth-first order a block needs only its own keys and
    those of its first node's ancestors, so the work does not grow with the square of the whole tree.
    """

    def __init__(
        self, tree: PrefixTree, device: torch.device, dtype: torch.dtype, queries: np.ndarray | None = None
    ) -> None:
        """Keys and values come for every node, and queries only for the nodes in `queries`, if given."""
        queries = np.arange(len(tree.ids)) if queries is None else queries
        smallest = 96 if device.type == "cpu" else 1024
        self._block_sizes: list[int] = []
        keys = []
        start = 0
        while start < len(queries):
            # Each block copies its ancestors' keys, so deep blocks are longer to keep the copies few.
            block = queries[start : start + max(smallest, tree.positions[queries[start]] // 2)]
            keys.append(np.flatnonzero(tree.ends[: block[-1] + 1] > block[0]))
            self._block_sizes.append(len(block))
            start += len(block)
        self._queries = torch.from_numpy(queries).to(device)
        self._key_counts = [len(block) for block in keys]
        self._keys = torch.from_numpy(np.concatenate(keys)).to(device)
        self._ends = torch.from_numpy(tree.ends).to(device)
        self._positions = torch.tensor(tree.positions, device=device)
        self._dtype = dtype
        self._masks: dict[int | None, list[Tensor]] = {}

    def __call__(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.window not in self._masks:
            self._masks[layer.window] = self._build_masks(layer.window)
        blocks = zip(
            query.unflatten(1, (key.shape[1], -1)).split(self._block_sizes),
            key.index_select(0, self._keys).unsqueeze(2).split(self._key_counts),
            value.index_select(0, self._keys).unsqueeze(2).split(self._key_counts),
            self._masks[layer.window],
            strict=True,
        )
        return torch.cat([_attend(layer, *block) for block in blocks]).flatten(1, 2)

    def _build_masks(self, window: int | None) -> list[Tensor]:
        masks = []
        blocks = self._queries[:, None].split(self._block_sizes)
        for keys, queries in zip(self._keys.split(self._key_counts), blocks, strict=True):
            visible = (keys <= queries) & (queries < self._ends[keys])
            if window is not None:
                visible &= self._positions[queries] - self._positions[keys] < window
            masks.append(additive_mask(visible, self._dtype))
        return masks


def _attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """query [queries, kv heads, heads per kv head, dim], key and value [keys, kv heads, 1, dim]."""
    query, key, value = (states.permute(1, 2, 0, 3) for states in (query, key, value))
    if layer.softcap is None:
        key, value = (states.expand(-1, query.shape[1], -1, -1) for states in (key, value))
        output = scaled_dot_product_attention(query, key, value, mask, scale=layer.scale)
    else:
        scores = soft_cap(query.float() @ key.float().mT * layer.scale, layer.softcap) + mask
        output = scores.softmax(-1).to(value.dtype) @ value
    return output.permute(2, 0, 1, 3)
