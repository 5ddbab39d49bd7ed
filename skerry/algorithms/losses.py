"""Token losses as pure functions. Every tensor is [tokens]."""

from dataclasses import dataclass

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0  # keeps exp() and the squared gradient finite in float32


@dataclass
class Streams:
    """The trainer's logprobs beside the streams of the same tokens."""

    logprobs: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    ref_logprobs: Tensor
    rl_weights: Tensor
    sample: Tensor  # which sample of the micro-batch each token belongs to

    @property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.sampler_logprobs

    @property
    def ratio(self) -> Tensor:
        return _exp(self.log_ratio)

    @property
    def probability_shift(self) -> Tensor:
        return self.logprobs.detach().exp() - self.sampler_logprobs.exp()

    def sample_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its sample."""
        return torch.zeros_like(values).index_add(0, self.sample, values).index_select(0, self.sample)


def _exp(values: Tensor) -> Tensor:
    """Bounded before the exponential, since masking an infinity afterwards gives a NaN gradient."""
    return values.clamp(max=_MAX_LOG_RATIO).exp()


def ipo(tokens: Streams, epsilon: float) -> Tensor:
    return -tokens.advantages * tokens.ratio * (tokens.probability_shift.abs() <= epsilon)


def dppo(tokens: Streams, low: float, high: float) -> Tensor:
    shift = tokens.probability_shift
    return (
        -tokens.advantages * tokens.ratio * torch.where(tokens.advantages > 0, shift <= high, shift >= -low)
    )


def icepop(tokens: Streams, low: float, high: float) -> Tensor:
    ratio = tokens.ratio
    return -tokens.advantages * ratio * ((low <= ratio) & (ratio <= high))


def clip(tokens: Streams, low: float, high: float) -> Tensor:
    return _clipped(tokens.ratio, tokens.advantages, low, high)


def cispo(tokens: Streams, cap: float) -> Tensor:
    return -tokens.ratio.detach().clamp(max=cap) * tokens.advantages * tokens.logprobs


def gspo(tokens: Streams, low: float, high: float) -> Tensor:
    live = (tokens.rl_weights != 0).float()
    mean = tokens.sample_sum(tokens.log_ratio * live) / tokens.sample_sum(live).clamp(min=1)
    return _clipped(_exp(mean), tokens.advantages, low, high)


def sao(tokens: Streams, low: float, high: float) -> Tensor:
    """With a gradient through the ratio, the sign would flip for tokens less likely than 1/e."""
    ratio = tokens.ratio.detach()
    return -ratio * tokens.advantages * tokens.logprobs * ((low < ratio) & (ratio < high))


def _clipped(ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def kl_to_start(logprobs: Tensor, start_logprobs: Tensor) -> Tensor:
    gap = start_logprobs - logprobs
    return _exp(gap) - gap - 1


def ref_kl(tokens: Streams) -> Tensor:
    """The policy gradient of the reverse KL to a reference, with a pull towards the sampler."""
    gap = (tokens.ref_logprobs - tokens.logprobs).detach()
    return -gap * tokens.ratio * (tokens.probability_shift >= -0.2) + 0.001 * tokens.log_ratio.square()
