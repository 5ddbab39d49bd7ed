"""A step's loss: each component's token losses, weighted and divided by its count over the whole step."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from skerry.algorithms import losses
from skerry.algorithms.losses import Streams
from skerry.config.learning import LossConfig
from skerry.episodes import Component, Sample
from skerry.errors import UserError
from skerry.user_code import blaming, import_object

Counts = Mapping[Component, int]


class Objective:
    def __init__(self, config: LossConfig) -> None:
        self.config = config
        self._custom = import_object(config.import_path) if config.type == "custom" else None

    def count(self, samples: Iterable[Sample]) -> Counts:
        """Each component's weighted tokens. gspo counts samples."""
        counts: Counter[Component] = Counter()
        for sample in samples:
            for component, weights in sample.weights.items():
                tokens = len(weights) - weights.count(0.0)
                counts[component] += min(tokens, 1) if self._is_by_sample(component) else tokens
        return dict(+counts)

    def share(
        self,
        samples: Sequence[Sample],
        logprobs: Tensor,
        counts: Counts,
        start_logprobs: Tensor | None = None,
    ) -> Tensor:
        """These samples' part of the step's loss. `counts` covers the whole step, so the parts add up."""

        def stream(of: Callable[[Sample], list[float] | None]) -> Tensor:
            return logprobs.new_tensor([v for s in samples for v in of(s) or [0.0] * len(s.completion)])

        def weights_of(component: Component) -> Tensor:
            return stream(lambda sample: sample.weights.get(component))

        lengths = torch.tensor([len(sample.completion) for sample in samples], device=logprobs.device)
        tokens = Streams(
            logprobs,
            sampler_logprobs=stream(lambda sample: sample.sampler_logprobs),
            advantages=stream(lambda sample: sample.advantages),
            ref_logprobs=stream(lambda sample: sample.ref_logprobs),
            rl_weights=weights_of("rl"),
            sample=torch.repeat_interleave(lengths),
        )
        terms: dict[Component, Callable[[], Tensor]] = {
            "rl": lambda: self._rl(tokens, start_logprobs),
            "ce": lambda: -logprobs,
            "ref_kl": lambda: losses.ref_kl(tokens),
        }
        parts = []
        for component, count in counts.items():
            weights = weights_of(component)
            if self._is_by_sample(component):
                weights = weights / tokens.sample_sum((weights != 0).float()).clamp(min=1)
            parts.append((weights * terms[component]()).sum() / count)
        return torch.stack(parts).sum()

    def try_out(self) -> None:
        """A user's loss that cannot run should fail before the model has loaded."""
        sample = Sample((0,), [0, 0], [-1.0, -2.0], 1.0, advantages=[0.5, 0.5], weights={"rl": [1.0, 1.0]})
        logprobs = torch.tensor(sample.sampler_logprobs, requires_grad=True)
        self.share([sample], logprobs, self.count([sample]))

    def _is_by_sample(self, component: Component) -> bool:
        return component == "rl" and self.config.type == "gspo"

    def _rl(self, tokens: Streams, start_logprobs: Tensor | None) -> Tensor:
        config = self.config
        if config.type == "custom" and self._custom:
            with blaming("loss", config.import_path):
                loss = self._custom(tokens, **config.args)
            if not (isinstance(loss, Tensor) and loss.shape == tokens.logprobs.shape and loss.requires_grad):
                raise UserError(f"loss {config.import_path} must return one loss a token, made from logprobs")
        else:
            loss = getattr(losses, config.type)(
                tokens, **config.model_dump(exclude={"type", "kl_tau", "kl_beta"})
            )
        if config.kl_tau:
            loss = loss + config.kl_tau * tokens.log_ratio.square()
        if start_logprobs is not None:
            loss = loss + config.kl_beta * losses.kl_to_start(tokens.logprobs, start_logprobs)
        return loss
