"""Drawing the next token of sequences in progress."""

import random
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from skerry.episodes import Completion, Request
from skerry.errors import UserError

_BLOCK = 128


class Decoding:
    """A request in progress. Its random numbers are its own, so its batch does not affect its draws."""

    def __init__(self, request: Request, stop_ids: frozenset[int]) -> None:
        self.request = request
        self.completion = Completion([], [], truncated=False)
        if request.truncates and request.logprobs:
            self.completion.kept = []
        self.done = False
        self.uniform = random.Random(request.seed).random
        self._stop_ids = stop_ids

    @property
    def ids(self) -> tuple[int, ...]:
        return (*self.request.prompt, *self.completion.ids)

    def append(self, token: int, logprob: float) -> None:
        completion = self.completion
        completion.ids.append(token)
        completion.logprobs.append(logprob)
        stopped = token in self._stop_ids
        self.done = stopped or len(completion.ids) == self.request.max_tokens
        completion.truncated = self.done and not stopped


def draw_tokens(logits: Tensor, rows: Sequence[Sequence[Decoding]]) -> None:
    """Extend each member of `rows[i]` from float32 `logits[i]`. All share their sampling settings."""
    request = rows[0][0].request
    temperature = request.temperature
    probabilities = (logits if temperature in (0, 1) else logits / temperature).softmax(-1)
    if request.truncates:
        probabilities = _truncate(probabilities, request.top_k, request.top_p)
        for row, is_kept in zip(rows, (probabilities > 0).cpu(), strict=True):
            kept = array("i", is_kept.nonzero().int().numpy().tobytes())
            for member in row:
                if member.completion.kept is not None:
                    member.completion.kept.append(kept)
    width = max(map(len, rows))
    if temperature == 0:
        tokens = logits.argmax(-1, keepdim=True).expand(-1, width)
    else:
        uniforms = [[member.uniform() for member in row] + [0.0] * (width - len(row)) for row in rows]
        tokens = quantiles(probabilities, logits.new_tensor(uniforms, dtype=torch.float64))
    logprobs = probabilities.gather(1, tokens).log()
    if logprobs.isnan().any():
        raise UserError("the model's output is not finite: its weights are damaged or training has diverged")
    for row, row_tokens, row_logprobs in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
        for member, token, logprob in zip(row, row_tokens, row_logprobs, strict=False):
            member.append(token, logprob)


def quantiles(probabilities: Tensor, shares: Tensor) -> Tensor:
    """[rows, vocabulary], float64 [rows, n] -> the tokens [rows, n] that those shares of the mass lie in.

    It finds a block of tokens first, since a running sum over all of them is slow.
    """
    vocabulary = probabilities.shape[1]
    padded = pad(probabilities, (0, missing)) if (missing := -vocabulary % _BLOCK) else probabilities
    blocks = padded.unflatten(1, (-1, _BLOCK))
    block, shares = _locate(blocks.sum(-1), shares)
    place, _ = _locate(blocks.gather(1, block[..., None].expand(-1, -1, _BLOCK)), shares[..., None])
    return (block * _BLOCK + place[..., 0]).clamp_(max=vocabulary - 1)


def _locate(masses: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Which of the masses each share of their sum falls into, never an empty one, and how far into it."""
    edges = pad(masses.cumsum(-1, dtype=torch.float64), (1, 0))
    points = shares.clamp(max=1 - 1e-15) * edges[..., -1:]
    above = torch.searchsorted(edges, points, right=True).clamp_(1, masses.shape[-1])  # for NaN
    low, high = edges.gather(-1, above - 1), edges.gather(-1, above)
    return above - 1, (points - low) / (high - low)


def _truncate(probabilities: Tensor, top_k: int, top_p: float) -> Tensor:
    """Keep the k likeliest tokens, then the fewest of those that hold a share p of them, and renormalise."""
    values, tokens = probabilities.topk(min(top_k or probabilities.shape[1], probabilities.shape[1]))
    if top_p < 1:
        values = values * (values.cumsum(-1) - values < top_p * values.sum(-1, keepdim=True))
    return torch.zeros_like(probabilities).scatter_(1, tokens, values / values.sum(-1, keepdim=True))
