"""A run in progress: its placement and rollouts, and the state that a checkpoint holds."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from skerry.episodes import Draw, Group, ScoringClient
from skerry.errors import UserError
from skerry.hosts.placement import Placement
from skerry.records import EvalRecord, StepRecord, best_step
from skerry.run.draws import Cursor
from skerry.run.health import Health
from skerry.run.plan import Plan
from skerry.run.rollouts import Rollouts
from skerry.run.runtime import Runtime
from skerry.run.step_record import step_record
from skerry.storage.checksums import Files, describe_bytes
from skerry.storage.location import Location
from skerry.store.checkpoints import Manifest
from skerry.store.run_store import RunStore
from skerry.sync.membership import Membership
from skerry.sync.session import Standing
from skerry.trainer.schedule import learning_rate


class Progress(BaseModel):
    """All state outside the trainer. It is replaced whole, together with the update that it belongs to."""

    step: int = 0
    cursors: dict[str, Cursor] = {}
    ahead: list[Draw] = []  # drawn, but not yet trained
    envs: dict[str, dict[str, Any]] = {}  # each one's own state
    health: Health = Health()
    record: StepRecord | None = None
    islands_id: str | None = None  # on an island: the run that it belongs to,
    round: int = 0  # and the last round that it has applied


@dataclass(frozen=True)
class Pending:
    """The envs that a step still needs groups from."""

    step: int
    envs: tuple[str, ...]


class Run:
    placement: Placement  # from `connect` on

    def __init__(
        self,
        plan: Plan,
        store: RunStore,
        runtime: Runtime,
        checkpoint: Manifest | None,
        place: Callable[[], Placement],
        membership: Membership | None = None,
    ) -> None:
        self.plan, self.config, self.store, self.runtime = plan, plan.config, store, runtime
        self._place, self.is_connected = place, False
        self.membership = membership
        self._standing: Standing | None = None  # after the last step
        self.progress = Progress(islands_id=membership.info.id if membership else None)
        self.evals = store.history.evals()
        origin = store.require_info().origin
        self.first_step = origin.step if origin else 0
        self._best_step = best_step(self.evals, self.first_step)
        if checkpoint:
            self.progress = self._saved_progress(checkpoint.step)
        if membership and self.progress.islands_id != membership.info.id:
            raise UserError(
                f"{store.root} is an island of an earlier run at {membership.store.root}; move it away, or "
                "give this run a new name"
            )
        if self.step == self.first_step:  # a fork's rewards need not be like its origin's
            self.progress.health = Health()
        for name in self.progress.envs.keys() & plan.envs.keys():
            plan.envs[name].restore(self.progress.envs[name])
        self.rollouts = Rollouts(plan, self.progress.cursors, self.progress.ahead)
        self.saved_step = self.step
        self._saved_at = time.monotonic()

    @property
    def step(self) -> int:
        """The last whole step."""
        return self.progress.step

    @property
    def is_finished(self) -> bool:
        is_exported = self.step >= self.config.steps and self.store.model_uri(self.step) is not None
        return is_exported and not (self.membership and self.evaluation_due)

    @property
    def engine(self) -> ScoringClient:
        return self.placement.sampler

    async def connect(self) -> None:
        """Set the envs up, and only then load the weights."""
        await self.aclose()  # what an earlier try has left
        self.placement = self._place()
        await self.plan.setup(self.placement)
        await self.placement.start(self.store.checkpoints.folder(self.step) if self.step else None)
        self.is_connected = True
        if (resolved := self.store.config()) and resolved.dtype != self.placement.dtype:
            self.store.write_config(resolved.model_copy(update={"dtype": self.placement.dtype}))
        if self.membership:
            await self._sync(self.membership)
        await self._publish()

    async def aclose(self) -> None:
        self.is_connected = False
        try:
            await self.plan.aclose()
        finally:
            if hasattr(self, "placement"):
                await self.placement.aclose()

    async def sync(self) -> StepRecord:
        """After an island's step, whose record gets the time that it took."""
        record, began = self.progress.record, time.monotonic()
        assert record and self.membership
        await self._sync(self.membership)
        record.metrics |= {"sync_seconds": time.monotonic() - began, "round": self.progress.round}
        return record

    async def _sync(self, membership: Membership) -> None:
        def once() -> Standing:
            progress = self.progress
            self._standing = self.placement.sync(progress.record, self.step >= self.config.steps)
            progress.round = self._standing.round or 0
            if progress.record:
                progress.record.policy_version = self.placement.version
            return self._standing

        began = time.monotonic()
        while True:
            async with self.placement.training():
                standing = await self.runtime.compute.run(once)
            if not standing.must_wait:
                return
            membership.require_patience(began)
            await asyncio.sleep(0.05)

    async def publish(self) -> None:
        """After a step, whose record gets the time and the bytes that it took."""
        assert self.progress.record is not None
        began = time.monotonic()
        metrics = await self._publish()
        self.progress.record.metrics |= metrics | {"publish_seconds": time.monotonic() - began}

    async def _publish(self) -> dict[str, float]:
        is_needed = self.evaluation_due or any(env.uses_live_policy for env in self.plan.envs.values())
        return await self.placement.publish() if is_needed else {}

    def begin_step(self) -> Pending:
        self._began = time.monotonic()
        self.rollouts.begin(self.step + 1)
        return self.pending()

    def pending(self) -> Pending:
        return Pending(self.step + 1, tuple(dict.fromkeys(draw.env for draw in self.rollouts.batch.pending)))

    async def train(self, step: int) -> StepRecord:
        """Apply a step, once. Rollouts for later steps go on meanwhile."""
        if step == self.step and self.progress.record:
            return self.progress.record
        async with self.placement.training():
            return await self.runtime.compute.run(self._apply, step)

    def _apply(self, step: int) -> StepRecord:
        """Runs on the compute thread, where no signal can come between its parts."""
        batch, sampled_at, version = self.rollouts.batch, time.monotonic(), self.placement.version
        health = self.progress.health.after_rollouts(batch.groups)
        self._estimate_values(batch.kept)
        self.store.history.write_rollouts(step, batch.groups)
        # Before the update, as a user's code that failed after it would leave the weights a step ahead.
        cursors, ahead = self.rollouts.drawer.snapshot(), self.rollouts.ahead
        envs = {name: env.state() for name, env in self.plan.envs.items()}
        update = self.placement.step(
            [sample for group in batch.kept for sample in group.samples],
            self.plan.objective.count(sample for group in batch.counted for sample in group.samples),
            learning_rate(self.config.optimizer, step, self.config.steps),
        )
        episodes = [episode for group in batch.groups for episode in group.episodes]
        health = health.after_update(update.version > version, update.version > 0, episodes)
        timings = {
            "rollout_seconds": sampled_at - self._began,
            "train_seconds": time.monotonic() - sampled_at,
        }
        record = step_record(step, batch, update, timings)
        changes = {"cursors": cursors, "ahead": ahead, "envs": envs, "health": health, "record": record}
        self.progress, self._standing = self.progress.model_copy(update=changes | {"step": step}), None
        return record

    def _estimate_values(self, groups: list[Group]) -> None:
        if samples := [sample for group in groups for sample in group.samples if sample.outcome is not None]:
            for sample, values in zip(samples, self.placement.values(samples), strict=True):
                sample.values = values
            for name, env in self.plan.envs.items():
                env.use_values([group for group in groups if group.draw.env == name])

    def end_step(self) -> StepRecord:
        record = self.progress.record
        assert record is not None
        record.seconds = time.monotonic() - self._began
        self.store.history.write_step(record)
        return record

    @property
    def evaluation_due(self) -> bool:
        every, is_an_end = self.config.eval.every_steps, self.step in (self.first_step, self.config.steps)
        scheduled = is_an_end or bool(every and self.step % every == 0)
        done = bool(self.evals) and self.evals[-1].step == self.step
        if done and self.membership and self.step == self.config.steps:  # the others may have gone on
            done = not self.membership.has_unevaluated_round()
        return scheduled and not done and any(env.eval_tasks for env in self.plan.envs.values())

    @property
    def checkpoint_due(self) -> bool:
        config = self.config.checkpoint
        if config.every_steps:
            scheduled = self.step % config.every_steps == 0
        else:
            scheduled = time.monotonic() - self._saved_at >= 60 * config.every_minutes
        is_wanted = self.step in (self.config.steps, self._best_step)
        is_overdue = bool(self.membership and self.step >= self.saved_step + self.membership.checkpoint_steps)
        return self.step > self.saved_step and (scheduled or is_wanted or is_overdue)

    @property
    def is_worth_saving(self) -> bool:
        """Not in an island's last round, since its last checkpoint is to hold what that round gives."""
        standing = self._standing
        return not (
            self.membership and self.step >= self.config.steps and (not standing or standing.must_wait)
        )

    def record_evaluation(self, records: list[EvalRecord], groups: list[Group]) -> None:
        if self.membership and self._standing and self._standing.is_global:
            self.membership.report_evaluation(records, self.progress.round)
        self.store.history.write_evaluation(self.step, records, groups)
        self.evals += records
        self._best_step = best_step(self.evals, self.first_step)

    def save(self) -> None:
        """Checkpoint the last whole step, on the compute thread."""
        progress, checkpoints = self.progress, self.store.checkpoints

        def write(folder: Location) -> Files:
            files, content = self.placement.save(folder), progress.model_dump_json().encode()
            (folder / "progress.json").write_bytes(content)
            return files | {"progress.json": describe_bytes([content])}

        if progress.step > self.saved_step and progress.record:
            self.store.history.write_step(progress.record)  # a signal may have come before `end_step`
            self.store.history.compact(through_step=progress.step)
            checkpoints.save(progress.step, self.placement.version, write)
            self.saved_step, self._saved_at = progress.step, time.monotonic()
        newest = checkpoints.steps()[-self.config.checkpoint.keep :]
        checkpoints.keep_only([*newest, self._best_step or 0])
        if self.membership and newest:
            self.membership.report(
                checkpoint_step=newest[-1], replays_from=self._saved_progress(newest[0]).round
            )

    def _saved_progress(self, step: int) -> Progress:
        return Progress.model_validate_json(
            (self.store.checkpoints.folder(step) / "progress.json").read_bytes()
        )

    def export(self) -> None:
        self.store.export(self.step, self.placement.export)
