"""Drawing the next token of sequences in progress."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from skerry.episodes import Completion, Request
from skerry.errors import UserError


class Decoding:
    """A request in progress. Its random numbers are its own, so its batch does not affect its draws."""

    def __init__(self, request: Request, stop_ids: frozenset[int]) -> None:
        self.request = request
        self.completion = Completion([], [], truncated=False)
        self.done = False
        self.uniform = random.Random(request.seed).random
        self._stop_ids = stop_ids

    def append(self, token: int, logprob: float) -> None:
        completion = self.completion
        completion.ids.append(token)
        completion.logprobs.append(logprob)
        stopped = token in self._stop_ids
        self.done = stopped or len(completion.ids) == self.request.max_tokens
        completion.truncated = self.done and not stopped


def draw_tokens(logits: Tensor, rows: Sequence[Sequence[Decoding]]) -> None:
    """Extend each member of `rows[i]` from float32 `logits[i]`. All share one temperature."""
    temperature = rows[0][0].request.temperature
    probabilities = (logits if temperature in (0, 1) else logits / temperature).softmax(-1)
    width = max(map(len, rows))
    if temperature == 0:
        tokens = logits.argmax(-1, keepdim=True).expand(-1, width)
    else:
        cumulative = probabilities.cumsum(-1, dtype=torch.float64)
        uniforms = [[member.uniform() for member in row] + [0.0] * (width - len(row)) for row in rows]
        points = cumulative.new_tensor(uniforms) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, points, right=True).clamp_(max=logits.shape[1] - 1)
    logprobs = probabilities.gather(1, tokens).log()
    if logprobs.isnan().any():
        raise UserError("the model's output is not finite: its weights are damaged or training has diverged")
    for row, row_tokens, row_logprobs in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
        for member, token, logprob in zip(row, row_tokens, row_logprobs, strict=False):
            member.append(token, logprob)
