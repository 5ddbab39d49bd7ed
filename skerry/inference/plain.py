"""Sampling on the plain path: transformers' own `generate`, with skerry drawing the tokens."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from skerry.inference.sequences import Decoding, draw_tokens
from skerry.model.policy import Policy


@torch.inference_mode()
def decode_plain(policy: Policy, wave: Sequence[Decoding]) -> Iterator[bool]:
    """Decode `wave` to its end. Only prompts of one length go together, so nothing is padded."""
    for _, members in groupby(wave, key=lambda member: len(member.request.prompt)):
        _generate(policy, list(members))
        yield True


def _generate(policy: Policy, members: list[Decoding]) -> None:
    def force_drawn_tokens(_: Tensor, logits: Tensor) -> Tensor:
        if live := [index for index, member in enumerate(members) if not member.done]:
            draw_tokens(logits[live].float(), [[members[index]] for index in live])
        tokens = torch.tensor([member.completion.ids[-1:] for member in members], device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens, 0)

    prompts = torch.tensor([member.request.prompt for member in members], device=policy.device)
    policy.module.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=max(member.request.max_tokens for member in members),
        do_sample=False,
        logits_processor=[force_drawn_tokens],
    )
