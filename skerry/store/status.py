"""A run as `skerry status` reports it."""

from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel

from skerry.records import EvalRecord, StepRecord, Subscriptable, comparable
from skerry.storage.documents import read_model
from skerry.store.run_store import RunStore, State


class Status(Subscriptable):
    run: str
    id: str
    state: State
    error: str | None
    step: int
    planned_steps: int | None = None  # the config's `steps`
    model_uri: str | None
    weights_sha256: str | None  # of the newest checkpoint's weights
    checkpoints: list[int]
    steps: list[StepRecord]
    evals: list[EvalRecord]


class _Planned(BaseModel):
    steps: int


class _StoredConfig(BaseModel):
    """Of all its settings only one is read, as importing the config's models is slow."""

    config: _Planned


def read_status(store: RunStore, with_metrics: bool = True) -> Status:
    """Leaving the steps' `metrics` out is quicker on a long run."""
    info, has_writer, attempt = store.require_info(), store.has_writer(), store.last_attempt()
    state = attempt.state if attempt else "running"
    steps, checkpoints = store.history.steps(with_metrics), store.checkpoints.steps()
    step = steps[-1].step if steps else info.origin.step if info.origin else 0
    stored = read_model(store.root / "config.json", _StoredConfig)
    return Status(
        run=str(store.root),
        id=info.id,
        state="stopped" if state == "running" and not has_writer else state,
        error=attempt.error if attempt else None,
        step=step,
        planned_steps=stored.config.steps if stored else None,
        model_uri=store.model_uri(step),
        weights_sha256=store.checkpoints.weights_sha256(),
        checkpoints=checkpoints,
        steps=steps,
        evals=store.history.evals(),
    )


def held_out_rewards(evals: Sequence[EvalRecord]) -> dict[int, float]:
    """By step, the mean over envs of each evaluation that was made like the newest."""
    by_step: dict[int, list[float]] = {}
    for record in comparable(evals):
        by_step.setdefault(record.step, []).append(record.reward)
    return {step: fmean(rewards) for step, rewards in by_step.items()}
