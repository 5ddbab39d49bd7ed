"""One optimizer step over a batch of samples, and the trainer's state on disk."""

import hashlib
import json
import logging
import math
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path

import torch

from skerry.algorithms.losses import loss_share
from skerry.config.schema import IpoConfig, OptimizerConfig, TrainerConfig
from skerry.episodes import Component, Sample
from skerry.errors import UserError, is_out_of_memory
from skerry.model.policy import Policy
from skerry.model.source import progress_bars_off
from skerry.trainer.logprobs import completion_logprobs, micro_batches
from skerry.trainer.optimizer import Optimizer

logger = logging.getLogger(__name__)


def micro_batch_tokens(config: TrainerConfig, device: torch.device) -> int:
    return config.micro_batch_tokens or (768 if device.type == "cpu" else 8192)


@dataclass(frozen=True)
class Update:
    version: int  # of the policy after the step
    mismatch_kl: float | None  # None where nothing was trained
    metrics: dict[str, float]


class Trainer:
    """Its methods take and return plain values and paths, so it need not share a process with the flow."""

    def __init__(
        self, policy: Policy, config: TrainerConfig, optimizer: OptimizerConfig, loss: IpoConfig
    ) -> None:
        self.policy = policy
        self.optimizer = Optimizer(policy.module, optimizer)
        self.version = 0
        self.interrupted = threading.Event()  # set from another thread to abandon a step, never half of one
        self._loss = loss
        self._token_limit = micro_batch_tokens(config, policy.device)
        self.micro_batch_tokens = self._token_limit
        self._max_mismatch = config.max_mismatch_kl or (1e-3 if policy.dtype == torch.float32 else 0.05)

    def step(self, samples: Sequence[Sample], counts: Mapping[Component, int]) -> Update:
        """Train on `samples`, dividing each loss component by its entry in `counts`."""
        samples = [sample for sample in samples if sample.has_signal]
        if not samples:
            return Update(self.version, None, {})
        metrics = self.backward(samples, counts)
        mismatch = metrics.pop("mismatch_kl")
        if mismatch > self._max_mismatch:
            raise UserError(
                f"sampler and trainer disagree: mismatch_kl is {mismatch:.3g}, above "
                f"trainer.max_mismatch_kl = {self._max_mismatch:g}. The step was not applied."
            )
        norm = self.optimizer.grad_norm()
        if not math.isfinite(norm):
            logger.warning("The gradient is not finite, so this step changes no weight.")
            return Update(self.version, None, {"nonfinite_gradient": 1})
        if norm > 0:
            self.optimizer.step(norm)
            self.version += 1
        return Update(self.version, mismatch, metrics | {"grad_norm": norm})

    def backward(self, samples: Sequence[Sample], counts: Mapping[Component, int]) -> dict[str, float]:
        """Leave the step's gradient on the master weights. Out of memory halves the micro-batch."""
        while True:
            batches = micro_batches(self.policy, samples, self.micro_batch_tokens)
            try:
                return self._accumulate(batches, counts)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            if not self.policy.tuned or self.micro_batch_tokens <= min(len(s.ids) for s in samples):
                raise UserError(
                    "out of memory with one sequence in a micro-batch; "
                    "lower sampling.max_tokens or use a smaller model"
                )
            self.micro_batch_tokens //= 2
            logger.warning("Out of memory: micro-batches now hold %d tokens.", self.micro_batch_tokens)

    def _accumulate(self, batches: list[list[Sample]], counts: Mapping[Component, int]) -> dict[str, float]:
        self.optimizer.zero_grad()
        tokens: Counter[str] = Counter()
        total = mismatch = 0.0
        for batch in batches:
            logprobs, forwarded = completion_logprobs(self.policy, batch)
            loss, streams = loss_share(batch, logprobs, counts, self._loss)
            loss.backward()
            log_ratio = streams.log_ratio.detach().double()
            mismatch += (log_ratio.expm1() - log_ratio).sum().item()
            total += loss.item()
            tokens.update(trained_tokens=len(logprobs), forward_tokens=forwarded)
            if self.interrupted.is_set():
                raise CancelledError
        return {**tokens, "loss": total, "mismatch_kl": mismatch / tokens["trained_tokens"]}

    def save(self, folder: Path) -> None:
        self.optimizer.save(folder)
        state = {"version": self.version, "micro_batch_tokens": self.micro_batch_tokens}
        (folder / "trainer.json").write_text(json.dumps(state | {"token_limit": self._token_limit}))

    def load(self, folder: Path) -> None:
        self.optimizer.load(folder)
        state = json.loads((folder / "trainer.json").read_text())
        self.version = state["version"]
        if state["token_limit"] == self._token_limit:  # a new setting overrides what was learnt under the old
            self.micro_batch_tokens = state["micro_batch_tokens"]

    def export(self, folder: Path) -> None:
        """Write the model in Hugging Face format, in the dtype that the sampler uses."""
        with progress_bars_off():
            self.policy.module.save_pretrained(folder)

    def policy_id(self) -> str:
        """A hash of all that decides the policy's output on this machine. It reads every weight."""
        policy = self.policy
        machine = [torch.__version__, policy.device.type, torch.get_num_threads(), sorted(policy.stop_ids)]
        hashed = hashlib.sha256(f"{machine} {policy.module.config.to_json_string()}".encode())
        for parameter in policy.module.parameters():
            hashed.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
        return hashed.hexdigest()
