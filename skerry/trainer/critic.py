"""Training a critic, and asking it for values."""

from collections.abc import Sequence
from itertools import accumulate, compress

import torch
from torch import Tensor

from skerry.config.learning import CriticConfig
from skerry.config.schema import OptimizerConfig
from skerry.episodes import Sample
from skerry.model.critic import bin_logprobs, expected_rewards, make_critic, target_distributions
from skerry.model.policy import Policy
from skerry.trainer.layout import Layout
from skerry.trainer.optimizer import Optimizer


class Critic:
    def __init__(
        self, model: Policy, config: CriticConfig, optimizer: OptimizerConfig, layout: Layout
    ) -> None:
        """`model` is a copy of the starting policy, which it takes over."""
        make_critic(model.module, config)
        layout.spread(model)
        self.model, self.config, self._layout = model, config, layout
        self.bins = [config.bins, *config.reward_range]
        self.optimizer = Optimizer(model.module, optimizer, layout, prefix="critic-")

    @torch.no_grad()
    def values(self, samples: Sequence[Sample], batches: list[list[Sample]]) -> list[list[float]]:
        """For each token of each completion; 0 for a reply's. `batches` are this rank's share."""
        ends = list(accumulate(len(sample.completion) for sample in samples))
        places = {id(s): range(end - len(s.completion), end) for s, end in zip(samples, ends, strict=True)}
        flat = [0.0] * ends[-1]
        for batch in batches:
            found = expected_rewards(self._logprobs(batch), self.config).tolist()
            wanted = [place for sample in batch for place in compress(places[id(sample)], sample.sampled)]
            for place, value in zip(wanted, found, strict=True):
                flat[place] = value
        flat = self._layout.total(flat)
        return [flat[places[id(sample)].start : places[id(sample)].stop] for sample in samples]

    def backward(self, samples: Sequence[Sample], batches: list[list[Sample]]) -> float:
        """Leave the gradient of the mean cross-entropy over all sampled tokens, and return that mean."""
        self.optimizer.zero_grad()
        count, total = sum(sum(sample.sampled) for sample in samples), 0.0
        for batch in batches:
            logprobs = self._logprobs(batch)
            rewards = logprobs.new_tensor([s.outcome for s in batch for _ in range(sum(s.sampled))])
            loss = -(target_distributions(rewards, self.config) * logprobs).sum() / count
            loss.backward()
            total += loss.item()
        return self._layout.total([total])[0]

    def _logprobs(self, batch: Sequence[Sample]) -> Tensor:
        return self._layout.logprobs(self.model, batch, bin_logprobs)[0]
