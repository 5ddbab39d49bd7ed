"""Sampling on the tuned path: prompts run once, and sequences share a row for as long as they agree."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from skerry.inference.cache import Cache
from skerry.inference.earlier_turns import EarlierTurns
from skerry.inference.sequences import Decoding, draw_tokens
from skerry.model.cpu import pack, using
from skerry.model.policy import Policy
from skerry.model.tree import Ids, PrefixTree, split_into_trees

PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}
_PACKING_PAYS_FROM = 40  # tokens

Row = list[Decoding]


@torch.inference_mode()
def decode_tuned(
    policy: Policy, wave: Sequence[Decoding], earlier: EarlierTurns, gives_way: Callable[[int, int], bool]
) -> Iterator[bool]:
    """Decode `wave`, yielding after each forward pass.

    It stops early if `gives_way(tokens drawn, members left)`. The rest can go on in a later wave.
    """
    by_prompt: dict[Ids, Row] = {}
    for member in wave:
        by_prompt.setdefault(member.ids, []).append(member)
    prompts, rows = list(by_prompt), list(by_prompt.values())
    prompt_of = {member: index for index, row in enumerate(rows) for member in row}
    max_tokens = max(member.request.max_tokens - len(member.completion.ids) for member in wave)
    cache = Cache(policy, [len(prompt) for prompt in prompts], len(wave), max_tokens - 1)

    last_states: dict[int, torch.Tensor] = {}
    for part in split_into_trees(list(map(earlier.unseen, prompts)), PREFILL_TOKENS[policy.device.type]):
        sequences = [prompts[index] for index in part]
        tree = PrefixTree(sequences)
        states = earlier.last_states(tree, sequences, partial(cache.prefill, tree, part))
        last_states.update(zip(part, states, strict=True))
        yield True
    logits = policy.logits(torch.stack([last_states[index] for index in range(len(prompts))]))

    is_long = max_tokens >= _PACKING_PAYS_FROM and not wave[0].request.multi_turn  # which may give way
    packed = pack(policy.module, len(wave)) if is_long and len(wave) > 4 else {}
    for drawn in range(1, max_tokens + 1):
        draw_tokens(logits, rows)
        left = sum(not member.done for row in rows for member in row)
        stops = not left or gives_way(drawn, left)
        for index, row in enumerate(rows):
            if row[0].request.multi_turn and (stops or any(member.done for member in row)):
                earlier.keep(row[0].ids[:-1], partial(cache.read, prompt_of[row[0]], index))
        yield True
        if stops:
            return
        rows = _regroup(rows, cache)
        leaders = [row[0] for row in rows]
        with using(packed):
            hidden = policy.hidden_states(
                [leader.completion.ids[-1] for leader in leaders],
                [len(leader.request.prompt) + len(leader.completion.ids) - 1 for leader in leaders],
                cache.decode([prompt_of[leader] for leader in leaders]),
            )
            logits = policy.logits(hidden)


def _regroup(rows: list[Row], cache: Cache) -> list[Row]:
    """Drop finished members and split rows whose members drew different tokens, moving few cache rows."""
    branches: list[tuple[int, Row]] = []
    for parent, row in enumerate(rows):
        by_token: dict[int, Row] = {}
        for member in row:
            if not member.done:
                by_token.setdefault(member.completion.ids[-1], []).append(member)
        branches += [(parent, branch) for branch in by_token.values()]
    placed: dict[int, Row] = {}
    moving = []
    for parent, branch in branches:
        if parent < len(branches) and parent not in placed:
            placed[parent] = branch
        else:
            moving.append((parent, branch))
    # No free row is anyone's parent, so the copies cannot overwrite each other's source.
    free = [index for index in range(len(branches)) if index not in placed]
    cache.copy_rows([parent for parent, _ in moving], free)
    placed.update(zip(free, [branch for _, branch in moving], strict=True))
    return [placed[index] for index in range(len(branches))]
