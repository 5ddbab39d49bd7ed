"""One optimizer step over a batch of samples, and the trainer's state on disk."""

import copy
import json
import logging
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from skerry.algorithms.objective import Counts, Objective
from skerry.config.islands import Role
from skerry.config.learning import CriticConfig
from skerry.config.schema import OptimizerConfig, TrainerConfig
from skerry.episodes import Sample
from skerry.errors import Interrupted, UserError, is_out_of_memory
from skerry.model.policy import Policy
from skerry.trainer.critic import Critic
from skerry.trainer.layout import Layout, OneRank
from skerry.trainer.optimizer import Optimizer

logger = logging.getLogger(__name__)

T = TypeVar("T")


def micro_batch_tokens(config: TrainerConfig, device: torch.device) -> int:
    return config.micro_batch_tokens or (768 if device.type == "cpu" else 8192)


@dataclass(frozen=True)
class Update:
    version: int  # of the policy after the step
    mismatch_kl: float | None  # None where nothing that the policy sampled was trained
    metrics: dict[str, float]


class Trainer:
    """Its methods take and return plain values and paths, so it need not share a process with the flow.

    With several ranks each makes the same calls, and only rank 0 is given folders.
    """

    def __init__(
        self,
        policy: Policy,
        config: TrainerConfig,
        optimizer: OptimizerConfig,
        objective: Objective,
        max_policy_age: int = 0,
        layout: Layout | None = None,
        load_again: Callable[[], Policy] | None = None,
        critic: CriticConfig | None = None,
    ) -> None:
        self.policy, self._layout = policy, layout or OneRank()
        # With LoRA the starting model is the policy less its adapters; otherwise it takes a copy.
        another = load_again or partial(copy.deepcopy, policy)
        self._start = another() if objective.config.kl_beta and not policy.adapters else policy
        self.critic = Critic(another(), critic, optimizer, self._layout) if critic else None
        if config.activation_checkpointing:
            for model in [policy, *([self.critic.model] if self.critic else [])]:
                model.checkpoint_activations()
        for model in dict.fromkeys([policy, self._start]):
            self._layout.spread(model)
        self.optimizer = Optimizer(policy.module, optimizer, self._layout)
        self._optimizers = {"actor": self.optimizer} | (
            {"critic": self.critic.optimizer} if self.critic else {}
        )
        self.version, self._has_changed = 0, False  # since the last step began
        self.interrupted = threading.Event()  # set from another thread to abandon a step, never half of one
        self._objective = objective
        self._max_age = max_policy_age
        self._token_limit = micro_batch_tokens(config, policy.device)
        self.micro_batch_tokens = self._token_limit
        usual = 1.0 if max_policy_age else 1e-3 if policy.dtype == torch.float32 else 0.05
        self._max_mismatch = config.max_mismatch_kl or usual

    def step(self, samples: Sequence[Sample], counts: Counts, lr: float) -> Update:
        """Train on `samples`, dividing each loss component by its entry in `counts`."""
        self._has_changed = False
        ages = [self.version - s.policy_version for s in samples if s.policy_version is not None]
        if ages and not 0 <= min(ages) <= max(ages) <= self._max_age:
            raise UserError(
                f"the sampler missed a publish: the trainer has policy version {self.version}, but got "
                f"samples of version {self.version - max(ages, key=abs)}. The step was not applied."
            )
        samples = [sample for sample in samples if sample.has_signal]
        if not samples:
            return Update(self.version, None, {})
        metrics = self.backward(samples, counts) | {"lr": lr} | ({"policy_age": max(ages)} if ages else {})
        if self._layout.rank:  # a vLLM may wake on this GPU, and only rank 0's process hears of that
            torch.cuda.empty_cache()
        mismatch = metrics.pop("mismatch_kl", None)
        if mismatch is not None and mismatch > self._max_mismatch:
            raise UserError(
                f"sampler and trainer disagree: mismatch_kl is {mismatch:.3g}, above "
                f"trainer.max_mismatch_kl = {self._max_mismatch:g}. The step was not applied."
            )
        norm = self.optimizer.grad_norm()
        if not math.isfinite(norm):
            logger.warning("The gradient is not finite, so this step changes no weight.")
            return Update(self.version, None, {"nonfinite_gradient": 1})
        metrics |= self._train_critic([sample for sample in samples if sample.outcome is not None], lr)
        if norm > 0:
            self.optimizer.step(norm, lr)
            self._count_change()
        return Update(self.version, mismatch, metrics | {"grad_norm": norm})

    def backward(self, samples: Sequence[Sample], counts: Counts) -> dict[str, float]:
        """Leave the step's gradient on the master weights."""
        return self._in_micro_batches(samples, partial(self._accumulate, counts=counts))

    def values(self, samples: Sequence[Sample]) -> list[list[float]]:
        assert self.critic is not None
        return self._in_micro_batches(samples, partial(self.critic.values, samples))

    def read(self, role: Role, names: Sequence[str]) -> Tensor:
        """These master weights, end to end, on rank 0's CPU."""
        with self._layout.in_step():
            values = self._optimizers[role].read(names)
        return values if self._layout.rank else values.cpu()

    def write(self, role: Role, names: Sequence[str], values: Tensor | None) -> None:
        """Replace them. With the step before it, this makes one new policy version."""
        with self._layout.in_step():
            self._optimizers[role].write(names, values)
        if role == "actor":
            self._count_change()

    def _count_change(self) -> None:
        self.version += not self._has_changed
        self._has_changed = True

    def _train_critic(self, samples: Sequence[Sample], lr: float) -> dict[str, float]:
        """Returns the figures of its first update, which is the one on unseen samples."""
        figures: dict[str, float] = {}
        if (critic := self.critic) and samples:
            for _ in range(critic.config.updates):
                loss = self._in_micro_batches(samples, partial(critic.backward, samples))
                if math.isfinite(norm := critic.optimizer.grad_norm()):
                    critic.optimizer.step(norm, lr * critic.config.lr_scale)
                    figures = figures or {"critic/loss": loss, "critic/grad_norm": norm}
        return figures

    def _in_micro_batches(self, samples: Sequence[Sample], work: Callable[[list[list[Sample]]], T]) -> T:
        """Out of memory halves one rank's micro-batch."""
        before = self.micro_batch_tokens
        while True:
            try:
                with self._layout.in_step():
                    batches = self._layout.micro_batches(self.policy, samples, self.micro_batch_tokens)
                    return work(batches)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            if all(sample.ids[:-1] == batch[0].ids[:-1] for batch in batches for sample in batch):
                self.micro_batch_tokens = before  # or a checkpoint would keep the halvings that did not help
                raise UserError(
                    "out of memory with one sequence in a micro-batch; lower sampling.max_tokens, "
                    "or use trainer.activation_checkpointing or LoRA"
                )
            self.micro_batch_tokens //= 2
            logger.warning("Out of memory: micro-batches now hold %d tokens.", self.micro_batch_tokens)

    def _accumulate(self, batches: list[list[Sample]], counts: Counts) -> dict[str, float]:
        self.optimizer.zero_grad()
        sums = dict.fromkeys(["trained_tokens", "forward_tokens", "loss", "mismatch", "compared"], 0.0)
        for batch in batches:
            start_logprobs = self._start_logprobs(batch)
            logprobs, forwarded = self._layout.logprobs(self.policy, batch)
            loss = self._objective.share(batch, logprobs, counts, start_logprobs) if batch else logprobs.sum()
            loss.backward()
            log_ratios = _log_ratios(batch, logprobs)
            mismatch = (log_ratios.expm1() - log_ratios).sum().item()
            for name, value in zip(
                sums, [len(logprobs), forwarded, loss.item(), mismatch, len(log_ratios)], strict=True
            ):
                sums[name] += value
            if self._layout.total([self.interrupted.is_set()])[0]:
                raise Interrupted
        metrics = dict(zip(sums, self._layout.total(list(sums.values())), strict=True))
        mismatch, compared = metrics.pop("mismatch"), metrics.pop("compared")
        return metrics | ({"mismatch_kl": mismatch / compared} if compared else {})

    @torch.no_grad()
    def _start_logprobs(self, batch: Sequence[Sample]) -> Tensor | None:
        if not self._objective.config.kl_beta:
            return None
        with self._start.adapters.disable_adapter() if self._start.adapters else nullcontext():
            return self._layout.logprobs(self._start, batch)[0]

    def save(self, folder: Path | None) -> None:
        with self._layout.in_step():
            for optimizer in self._optimizers.values():
                optimizer.save(folder)
        if folder:
            state: dict[str, object] = {
                "version": self.version,
                "micro_batch_tokens": self.micro_batch_tokens,
            }
            state |= {"critic_bins": self.critic.bins} if self.critic else {}
            (folder / "trainer.json").write_text(json.dumps(state | {"token_limit": self._token_limit}))

    def load(self, folder: Path | None) -> None:
        with self._layout.in_step():
            self.optimizer.load(folder)
            state = json.loads((folder / "trainer.json").read_text()) if folder else {}
            # A fork starts a new critic if its origin had none, or one whose bins meant something else.
            if self.critic and self._layout.total([state.get("critic_bins") == self.critic.bins])[0]:
                self.critic.optimizer.load(folder)
            shared = self._layout.total(
                [state.get(k, 0) for k in ("version", "token_limit", "micro_batch_tokens")]
            )
        self.version, token_limit, halved = map(int, shared)
        if token_limit == self._token_limit:  # a new setting overrides a halving of the old
            self.micro_batch_tokens = halved

    def export(self, folder: Path | None) -> None:
        """Write the model as the sampler takes it."""
        tensors, layout = self.policy.saved_tensors(), self._layout
        with layout.in_step():
            whole = {t: layout.whole(layout.shard(t), t) for t in dict.fromkeys(tensors.values())}
        if folder:
            self.policy.save(folder, {name: whole[tensor] for name, tensor in tensors.items()})

    def publish(self, folder: Path | None, probe: Sample) -> list[float]:
        """Export for a sampler. Returns the logprobs that it must give for `probe`."""
        with torch.no_grad(), self._layout.in_step():
            logprobs = self._layout.logprobs(self.policy, [probe])[0].tolist()
        self.export(folder)
        return logprobs


def _log_ratios(batch: Sequence[Sample], logprobs: Tensor) -> Tensor:
    """Trainer less sampler, on the tokens that the policy sampled."""
    ours = logprobs.detach().cpu().double()
    pairs = zip(batch, ours.split([len(sample.completion) for sample in batch]), strict=True) if batch else ()
    parts = [
        (part - part.new_tensor(s.sampler_logprobs))[s.sampled] for s, part in pairs if s.sampler_logprobs
    ]
    return torch.cat([ours[:0], *parts])
