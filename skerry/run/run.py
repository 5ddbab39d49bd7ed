"""A run in progress: its trainer, engine and envs, and the state that a checkpoint holds."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from skerry.algorithms.losses import count_tokens
from skerry.concurrency import gather
from skerry.envs.metrics import group_metrics
from skerry.episodes import Draw, Group
from skerry.inference.local import LocalEngine
from skerry.model.policy import load_policy
from skerry.records import EvalRecord, StepRecord, best_step
from skerry.run.batch import Batch, Cursor
from skerry.run.health import Health
from skerry.run.plan import Plan
from skerry.run.runtime import Runtime
from skerry.store.checkpoints import Manifest
from skerry.store.run_store import RunStore
from skerry.trainer.trainer import Trainer, Update


class Progress(BaseModel):
    """All state outside the trainer. It is replaced whole, together with the update that it belongs to."""

    step: int = 0
    cursors: dict[str, Cursor] = {}
    health: Health = Health()
    record: StepRecord | None = None


@dataclass(frozen=True)
class Pending:
    """The envs that a step still needs groups from. `round` counts the refills and retries."""

    step: int
    round: int
    envs: tuple[str, ...]


class Run:
    trainer: Trainer  # these two exist once `connect` has returned
    engine: LocalEngine

    def __init__(self, plan: Plan, store: RunStore, runtime: Runtime, checkpoint: Manifest | None) -> None:
        self.plan, self.config, self.store, self.runtime = plan, plan.config, store, runtime
        self.progress = Progress()
        self.evals = store.history.evals()
        origin = store.require_info().origin
        self.first_step = origin.step if origin else 0
        if checkpoint:
            saved = (store.checkpoints.folder(checkpoint.step) / "progress.json").read_bytes()
            self.progress = Progress.model_validate_json(saved)
        if self.step == self.first_step:  # a fork's rewards need not be like its origin's
            self.progress.health = Health()
        self.saved_step = self.step
        self._saved_at = time.monotonic()
        self._rollouts: dict[Draw, asyncio.Task[Group]] = {}

    @property
    def step(self) -> int:
        """The last whole step."""
        return self.progress.step

    @property
    def is_finished(self) -> bool:
        return self.step >= self.config.steps and self.store.model_uri(self.step) is not None

    def connect(self) -> None:
        """Start the rewards, and only then load the weights."""
        self.runtime.wait(self.plan.setup())
        self.runtime.compute(self._load)

    def _load(self) -> None:
        config = self.config
        policy = load_policy(self.plan.model, config.trainer)
        self.engine = LocalEngine(policy, config.inference, self.runtime.compute_thread)
        self.trainer = Trainer(policy, config.trainer, config.optimizer, config.loss)
        if self.step:
            self.trainer.load(self.store.checkpoints.folder(self.step))
        self.engine.publish(self.trainer.version)

    def begin_step(self) -> Pending:
        self._began = time.monotonic()
        filters = {name: env.filters for name, env in self.plan.envs.items()}
        self._batch = Batch(self.config, self.progress.cursors, filters)
        return self._pending(self.step + 1, 0)

    async def generate(self, env: str) -> list[Group]:
        """One env's pending groups. Those of all envs start together, so that the engine batches them."""
        for draw in self._batch.pending:
            if draw not in self._rollouts:
                rollout = self.plan.envs[draw.env].rollout(draw, self.engine, self.step)
                self._rollouts[draw] = asyncio.create_task(rollout)
        draws = [draw for draw in self._batch.pending if draw.env == env]
        try:
            return await gather(self._rollouts[draw] for draw in draws)
        except BaseException:
            for draw in draws:
                del self._rollouts[draw]
            raise

    def filter(self, pending: Pending) -> Pending:
        self._batch.admit({draw: self._rollouts.pop(draw).result() for draw in self._batch.pending})
        return self._pending(pending.step, pending.round + 1)

    def _pending(self, step: int, round: int) -> Pending:
        return Pending(step, round, tuple(dict.fromkeys(draw.env for draw in self._batch.pending)))

    def train(self, step: int) -> StepRecord:
        """Apply a step, once. It runs on the compute thread, where no signal can come between its parts."""
        if step == self.step and self.progress.record:
            return self.progress.record
        batch, sampled_at, version = self._batch, time.monotonic(), self.trainer.version
        if any(sample.policy_version != version for sample in batch.trained_samples):
            raise RuntimeError(f"step {step} was not sampled from policy version {version}")
        health = self.progress.health.after_rollouts(batch.groups)
        self.store.history.write_rollouts(step, batch.groups)
        update = self.trainer.step(batch.trained_samples, count_tokens(batch.counted_samples))
        episodes = [episode for group in batch.groups for episode in group.episodes]
        health = health.after_update(update.version > version, update.version > 0, episodes)
        timings = {
            "rollout_seconds": sampled_at - self._began,
            "train_seconds": time.monotonic() - sampled_at,
        }
        record = _step_record(step, batch, update, timings)
        self.progress = Progress(step=step, cursors=batch.cursors, health=health, record=record)
        return record

    def end_step(self) -> StepRecord:
        record = self.progress.record
        assert record is not None
        record.seconds = time.monotonic() - self._began
        self.store.history.write_step(record)
        return record

    @property
    def evaluation_due(self) -> bool:
        every = self.config.eval.every_steps
        scheduled = self.step in (self.first_step, self.config.steps) or bool(
            every and self.step % every == 0
        )
        done = bool(self.evals) and self.evals[-1].step == self.step
        return scheduled and not done and any(env.eval_tasks for env in self.plan.envs.values())

    @property
    def checkpoint_due(self) -> bool:
        config = self.config.checkpoint
        if config.every_steps:
            scheduled = self.step % config.every_steps == 0
        else:
            scheduled = time.monotonic() - self._saved_at >= 60 * config.every_minutes
        return self.step > self.saved_step and (
            scheduled or self.step in (self.config.steps, best_step(self.evals, self.first_step))
        )

    def record_evaluation(self, records: list[EvalRecord], groups: list[Group]) -> None:
        self.store.history.write_evaluation(self.step, records, groups)
        self.evals += records

    def save(self) -> None:
        """Checkpoint the last whole step, on the compute thread."""
        progress, checkpoints = self.progress, self.store.checkpoints

        def write(folder: Path) -> None:
            self.trainer.save(folder)
            (folder / "progress.json").write_text(progress.model_dump_json())

        if progress.step > self.saved_step and progress.record:
            self.store.history.write_step(progress.record)  # a signal may have come before `end_step`
            self.store.history.compact(through_step=progress.step)
            checkpoints.save(progress.step, self.trainer.version, write)
            self.saved_step, self._saved_at = progress.step, time.monotonic()
        checkpoints.keep_only(
            [
                *checkpoints.steps()[-self.config.checkpoint.keep :],
                best_step(self.evals, self.first_step) or 0,
            ]
        )

    def export(self) -> None:
        templates = {env.renderer_config.chat_template for env in self.config.envs}
        tokenizer = self.plan.model.tokenizer
        if len(templates) == 1 and isinstance(template := templates.pop(), str):
            tokenizer.chat_template = template

        def write(folder: Path) -> None:
            self.trainer.export(folder)
            tokenizer.save_pretrained(folder)

        self.store.export(self.step, write)


def _step_record(step: int, batch: Batch, update: Update, timings: dict[str, float]) -> StepRecord:
    groups = batch.groups
    rewards = [reward for group in groups for _, reward in group.scored]
    logprobs = [value for group in groups for sample in group.samples for value in sample.sampler_logprobs]
    metrics = update.metrics | timings | {"entropy": -fmean(logprobs), "groups/kept": len(batch.kept)}
    metrics |= Counter(f"groups/{group.rejected_by}" for group in groups if group.rejected_by)
    for env in dict.fromkeys(group.draw.env for group in groups):
        of_env = group_metrics([group for group in groups if group.draw.env == env])
        metrics |= {f"envs/{env}/{name}": value for name, value in of_env.items()}
    return StepRecord(
        step=step,
        reward=fmean(rewards) if rewards else None,
        seconds=sum(timings.values()),
        completion_tokens=len(logprobs),
        mismatch_kl=update.mismatch_kl,
        policy_version=update.version,
        metrics=metrics,
    )
