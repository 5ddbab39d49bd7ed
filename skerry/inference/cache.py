"""Keys and values for decoding: one copy of each prompt, and a preallocated row for each continuation."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skerry.model.attention import Attention, Layer, additive_mask, soft_cap
from skerry.model.policy import Policy
from skerry.model.tree import PrefixTree


def cache_shape(model_config: Any) -> tuple[int, int, int]:
    """Layers, key-value heads and head size."""
    config = model_config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return config.num_hidden_layers, getattr(config, "num_key_value_heads", None) or heads, size


class Cache:
    """All rows have decoded equally many tokens. The live ones are always the first."""

    def __init__(self, policy: Policy, prompt_lengths: Sequence[int], max_rows: int, max_tokens: int) -> None:
        layers, heads, size = cache_shape(policy.module.config)
        self._device, self._dtype = policy.device, policy.dtype
        self._lengths = torch.tensor(prompt_lengths, device=policy.device)
        like = self._lengths.new_empty(0, dtype=policy.dtype)
        self._prompts = like.new_empty(layers, 2, len(prompt_lengths), heads, max(prompt_lengths), size)
        self._rows = like.new_empty(layers, 2, max_rows, heads, max_tokens, size)
        self._decoded = 0

    def prefill(self, tree: PrefixTree, prompts: Sequence[int], attention: Attention) -> Attention:
        """`attention` over `tree`, which now also stores the tree's sequences as these prompts."""
        width = self._prompts.shape[-2]
        # Padding is masked but must be finite, so it repeats a real token.
        padded = np.stack([np.pad(path, (0, width - len(path)), mode="edge") for path in tree.paths])
        nodes = torch.from_numpy(padded).to(self._device)
        places = torch.tensor(prompts, device=self._device)

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            for stored, states in zip(self._prompts[layer.number], (key, value), strict=True):
                stored[places] = states[nodes].transpose(1, 2)
            return attention(layer, query, key, value)

        return attend

    def read(self, prompt: int, row: int, start: int) -> Tensor:
        """A sequence's keys and values from token `start` on: [layers, 2, kv heads, tokens, size]."""
        length = int(self._lengths[prompt])
        own = self._rows[:, :, row, :, max(0, start - length) : self._decoded]
        return torch.cat([self._prompts[:, :, prompt, :, start:length], own], dim=-2)

    def copy_rows(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._rows[:, :, target, :, : self._decoded] = self._rows[:, :, source, :, : self._decoded]

    def decode(self, row_prompts: Sequence[int]) -> Attention:
        """Attention for one more token in each live row, given the prompt that each continues."""
        rows, step = len(row_prompts), self._decoded
        self._decoded += 1
        # The queries of one prompt meet its keys in one product, through a grid [prompts, seats].
        live = slice(min(row_prompts), max(row_prompts) + 1)
        prompts, lengths = self._prompts[:, :, live], self._lengths[live, None]
        seats = max(Counter(row_prompts).values())
        taken: Counter[int] = Counter()
        seat_list, grid = [], [0] * (len(lengths) * seats)
        for row, prompt in enumerate(row_prompts):
            seat_list.append((prompt - live.start) * seats + taken[prompt])
            grid[seat_list[-1]] = row
            taken[prompt] += 1
        seat_of_row, row_of_seat = (torch.tensor(index, device=self._device) for index in (seat_list, grid))
        positions = torch.arange(prompts.shape[-2], device=self._device)
        masks: dict[int | None, Tensor] = {}

        def by_prompt(values: Tensor) -> Tensor:
            """[rows, kv heads, n, x] -> [prompts, kv heads, seats * n, x]"""
            return values.index_select(0, row_of_seat).unflatten(0, (-1, seats)).transpose(1, 2).flatten(2, 3)

        def by_row(values: Tensor) -> Tensor:
            return values.unflatten(2, (seats, -1)).transpose(1, 2).flatten(0, 1).index_select(0, seat_of_row)

        def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            window = layer.window
            if window not in masks:
                visible = positions < lengths
                if window is not None:
                    visible &= lengths + step - positions < window
                masks[window] = additive_mask(visible, self._dtype)[:, None, None]
            first = 0 if window is None else max(0, step + 1 - window)
            keys, values = self._rows[layer.number, :, :rows, :, first : step + 1]
            keys[:, :, -1], values[:, :, -1] = key, value
            prompt_keys, prompt_values = prompts[layer.number]
            # Scores are float32, as in the trainer: Qwen2's run to thousands, where bfloat16's step is 16.
            query = (query.float() * layer.scale).unflatten(1, (key.shape[1], -1))
            on_prompt = soft_cap(by_prompt(query) @ prompt_keys.float().mT, layer.softcap).add_(masks[window])
            scores = torch.cat([by_row(on_prompt), soft_cap(query @ keys.float().mT, layer.softcap)], dim=-1)
            weights = scores.softmax(-1).to(self._dtype)
            on_prompt, on_row = weights.split([len(positions), keys.shape[2]], dim=-1)
            return by_row(by_prompt(on_prompt) @ prompt_values).add_(on_row @ values).flatten(1, 2)

        return attend
