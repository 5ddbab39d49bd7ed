"""The policy's logprobs of completion tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from skerry.episodes import Sample
from skerry.model.policy import Policy
from skerry.model.tree import PrefixTree, split_into_trees

CHUNK_LOGITS = {"cpu": 2**23 - 2**10, "cuda": 2**27}  # a CPU chunk stays under glibc's mmap threshold
KEPT_CHUNKS = 6  # later chunks are computed again in the backward pass, which bounds memory


def micro_batches(policy: Policy, samples: Sequence[Sample], max_tokens: int) -> list[list[int]]:
    """Indices of the samples that go through one forward pass together. They share a temperature."""
    if not policy.tuned:
        return [[index] for index in range(len(samples))]
    batches = []
    for temperature in sorted({sample.temperature for sample in samples}):
        members = [index for index, sample in enumerate(samples) if sample.temperature == temperature]
        parts = split_into_trees([samples[index].ids[:-1] for index in members], max_tokens)
        batches += [[members[index] for index in part] for part in parts]
    return batches


def predicting_states(policy: Policy, batch: Sequence[Sample]) -> tuple[Tensor, Tensor, int]:
    """Hidden states, or logits on the plain path; the row before each completion token; the tokens run."""
    if not policy.tuned:
        (sample,) = batch
        logits = policy.plain_logits(sample.ids[:-1], len(sample.prompt) - 1)
        return logits, torch.arange(len(logits), device=policy.device), len(sample.ids) - 1
    tree = PrefixTree([sample.ids[:-1] for sample in batch])
    predicting = [path[len(sample.prompt) - 1 :] for sample, path in zip(batch, tree.paths, strict=True)]
    nodes = torch.from_numpy(np.concatenate(predicting)).to(policy.device)
    return policy.tree_states(tree), nodes, len(tree.ids)


def completion_logprobs(policy: Policy, batch: Sequence[Sample]) -> tuple[Tensor, int]:
    """A micro-batch's logprobs [completion tokens] in order, and how many tokens the model ran on.

    A reply's token gets 0 unless it has a `ce` weight, which spares the output layer most of a long reply.
    """
    states, nodes, forwarded = predicting_states(policy, batch)

    def look_up(places: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        if not policy.tuned:
            return (states / temperature).log_softmax(-1)[places, tokens]
        needed, rows = nodes[places].unique(return_inverse=True)
        return _chunked_head(policy, states.index_select(0, needed), rows, tokens, temperature)

    ids, sampled, echoed, kept_places, kept_ids = (
        torch.from_numpy(array).to(policy.device) for array in _wanted_logprobs(batch)
    )
    found = look_up(
        torch.cat([sampled, kept_places]), torch.cat([ids[sampled], kept_ids]), batch[0].temperature
    )
    logprobs = found.new_zeros(len(ids)).index_copy(0, sampled, found[: len(sampled)])
    if len(kept_ids):  # renormalise over the tokens that the sampler kept
        mass = torch.ones_like(logprobs).index_fill(0, kept_places, 0)
        logprobs = logprobs - mass.index_add(0, kept_places, found[len(sampled) :].exp()).log()
    if len(echoed):  # text that the policy did not sample is learnt at temperature 1
        logprobs = logprobs.index_copy(0, echoed, look_up(echoed, ids[echoed], 1.0))
    return logprobs, forwarded


def _wanted_logprobs(batch: Sequence[Sample]) -> list[np.ndarray]:
    """The completion tokens; the places of the sampled and the echoed; each kept token's place and id."""
    ids = np.concatenate([sample.completion for sample in batch])
    is_sampled = np.concatenate([sample.sampled for sample in batch])
    ce = np.concatenate([sample.weights.get("ce") or np.zeros(len(sample.completion)) for sample in batch])
    kept = [tokens for sample in batch for tokens in sample.kept or [()] * len(sample.completion)]
    return [
        ids,
        np.flatnonzero(is_sampled),
        np.flatnonzero(~is_sampled & (ce != 0)),
        np.repeat(np.arange(len(ids)), list(map(len, kept))),
        np.concatenate([ids[:0], *filter(len, kept)], dtype=np.int64),
    ]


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
        kept = number < KEPT_CHUNKS
        values = pick(states, flat) if kept else checkpoint(pick, states, flat, use_reentrant=False)
        logprobs = logprobs.index_copy(0, places, values)
    return logprobs
