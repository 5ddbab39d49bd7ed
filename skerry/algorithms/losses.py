"""Token losses as pure functions. Every tensor is [tokens]."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from skerry.config.schema import IpoConfig
from skerry.episodes import Component, Sample

_MAX_LOG_RATIO = 20.0  # keeps exp() and the squared gradient finite in float32


@dataclass
class Streams:
    """The trainer's logprobs beside the streams of the same tokens."""

    logprobs: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    ref_logprobs: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.sampler_logprobs

    @property
    def probability_shift(self) -> Tensor:
        return self.logprobs.detach().exp() - self.sampler_logprobs.exp()

    def ratio(self, keep: Tensor) -> Tensor:
        """The importance ratio where `keep`, else 0. Masking comes first, as 0 * inf is NaN."""
        return self.log_ratio.where(keep, 0).clamp(max=_MAX_LOG_RATIO).exp() * keep


def ipo(tokens: Streams, config: IpoConfig) -> Tensor:
    return -tokens.advantages * tokens.ratio(keep=tokens.probability_shift.abs() <= config.epsilon)


def cross_entropy(tokens: Streams) -> Tensor:
    return -tokens.logprobs


def ref_kl(tokens: Streams) -> Tensor:
    """The policy gradient of the reverse KL to a reference, with a pull towards the sampler."""
    gap = (tokens.ref_logprobs - tokens.logprobs).detach()
    return -gap * tokens.ratio(keep=tokens.probability_shift >= -0.2) + 0.001 * tokens.log_ratio.square()


def count_tokens(samples: Iterable[Sample]) -> dict[Component, int]:
    """Each component's weighted tokens: the denominators of a step's loss."""
    counts: Counter[Component] = Counter()
    for sample in samples:
        for component, weights in sample.weights.items():
            counts[component] += len(weights) - weights.count(0.0)
    return dict(+counts)


def loss_share(
    samples: Sequence[Sample], logprobs: Tensor, counts: Mapping[Component, int], config: IpoConfig
) -> tuple[Tensor, Streams]:
    """These samples' part of the step's loss. `counts` covers the whole step, so the parts add up."""

    def stream(of: Callable[[Sample], list[float] | None]) -> Tensor:
        values = [value for sample in samples for value in of(sample) or [0.0] * len(sample.completion)]
        return torch.tensor(values, dtype=logprobs.dtype, device=logprobs.device)

    def share(component: Component) -> Tensor:
        weights = stream(lambda sample: sample.weights.get(component))
        return (weights * terms[component](tokens)).sum() / counts[component]

    terms: dict[Component, Callable[[Streams], Tensor]] = {
        "rl": lambda tokens: ipo(tokens, config),
        "ce": cross_entropy,
        "ref_kl": ref_kl,
    }
    tokens = Streams(
        logprobs,
        sampler_logprobs=stream(lambda sample: sample.sampler_logprobs),
        advantages=stream(lambda sample: sample.advantages),
        ref_logprobs=stream(lambda sample: sample.ref_logprobs),
    )
    return torch.stack([share(component) for component in counts]).sum(), tokens
