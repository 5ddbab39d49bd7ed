"""The policy's logprobs of completion tokens, with gradients."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from skerry.episodes import Sample
from skerry.model.policy import Policy
from skerry.model.tree import PrefixTree, split_into_trees

CHUNK_LOGITS = {"cpu": 2**23 - 2**10, "cuda": 2**27}  # a CPU chunk stays under glibc's mmap threshold
_KEPT_CHUNKS = 6  # later chunks are computed again in the backward pass, which bounds memory


def micro_batches(policy: Policy, samples: Sequence[Sample], max_tokens: int) -> list[list[Sample]]:
    """Samples that go through one forward pass together. They share a temperature."""
    if not policy.tuned:
        return [[sample] for sample in samples]
    batches = []
    for _, same in groupby(sorted(samples, key=lambda s: s.temperature), key=lambda s: s.temperature):
        members = list(same)
        parts = split_into_trees([sample.ids[:-1] for sample in members], max_tokens)
        batches += [[members[index] for index in part] for part in parts]
    return batches


def completion_logprobs(policy: Policy, batch: Sequence[Sample]) -> tuple[Tensor, int]:
    """A micro-batch's logprobs [completion tokens] in order, and how many tokens the model ran on."""
    temperature = batch[0].temperature
    targets = torch.tensor([token for sample in batch for token in sample.completion], device=policy.device)
    if not policy.tuned:
        (sample,) = batch
        logits = policy.plain_logits(sample.ids[:-1])[len(sample.prompt) - 1 :]
        return (logits / temperature).log_softmax(-1).gather(1, targets[:, None])[:, 0], len(sample.ids) - 1
    tree = PrefixTree([sample.ids[:-1] for sample in batch])
    predicting = [path[len(sample.prompt) - 1 :] for sample, path in zip(batch, tree.paths, strict=True)]
    nodes, rows = torch.from_numpy(np.concatenate(predicting)).to(policy.device).unique(return_inverse=True)
    hidden = policy.tree_states(tree).index_select(0, nodes)
    return _chunked_head(policy, hidden, rows, targets, temperature), len(tree.ids)


def _chunked_head(
    policy: Policy, hidden: Tensor, rows: Tensor, targets: Tensor, temperature: float
) -> Tensor:
    """The logprob of `targets[i]` after `hidden[rows[i]]`, never holding all logits at once."""

    def pick(states: Tensor, flat_indices: Tensor) -> Tensor:
        logits = policy.logits(states)
        scaled = logits if temperature == 1 else logits / temperature
        return scaled.log_softmax(-1).flatten().index_select(0, flat_indices)

    vocabulary = policy.module.get_output_embeddings().out_features
    size = max(1, CHUNK_LOGITS[policy.device.type] // vocabulary)
    logprobs = hidden.new_zeros(len(targets), dtype=torch.float32)
    for number, states in enumerate(hidden.split(size)):
        (places,) = torch.where(rows // size == number)
        flat = rows[places] % size * vocabulary + targets[places]
        kept = number < _KEPT_CHUNKS
        values = pick(states, flat) if kept else checkpoint(pick, states, flat, use_reentrant=False)
        logprobs = logprobs.index_copy(0, places, values)
    return logprobs
