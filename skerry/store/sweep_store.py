"""One sweep's folder: what it searches, its trials' results, and their runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any
from uuid import uuid4

from pydantic import BaseModel, Field, computed_field

from skerry.config.canonical import ResolvedConfig
from skerry.config.sweep import SweepConfig
from skerry.errors import UserError
from skerry.storage.documents import numbered, read_model, write_model
from skerry.storage.location import Location, in_threads
from skerry.storage.locks import lock_on
from skerry.store.checkpoints import FORMAT_VERSION
from skerry.store.run_store import RunStore, claimed, require_readable

SWEEP_TAG = "skerry_sweep_id"  # on each trial in MLflow; a dot would nest in the config that sets it


class SweepInfo(BaseModel):
    format_version: int = FORMAT_VERSION
    id: str = Field(default_factory=lambda: str(uuid4()))
    resolved: ResolvedConfig

    @property
    def settings(self) -> SweepConfig:
        assert self.resolved.config.sweep is not None
        return self.resolved.config.sweep


class Trial(BaseModel):
    """One point of the search. It has a run for each seed."""

    number: int
    values: dict[str, Any]
    scores: dict[int, float | None]  # by seed
    errors: dict[int, str] = {}
    launches: dict[int, int] = {}  # the number of each run's newest job

    @computed_field  # type: ignore[prop-decorator]
    @property
    def objective(self) -> float | None:
        scores = [score for score in self.scores.values() if score is not None]
        return fmean(scores) if len(scores) == len(self.scores) else None


class SweepStatus(BaseModel):
    sweep: str
    id: str
    is_running: bool
    objective: str
    trials: list[Trial]
    best: int | None  # a trial's number
    best_runs: list[str]


class SweepStore:
    def __init__(self, location: str | Location) -> None:
        self.root = Location(location)
        self._lock = lock_on(self.root)

    def info(self) -> SweepInfo | None:
        require_readable(self.root / "sweep.json")
        return read_model(self.root / "sweep.json", SweepInfo)

    def trials(self) -> list[Trial]:
        found = in_threads(lambda entry: read_model(entry[1], Trial), numbered(self.root / "trials"))
        return [trial for trial in found if trial]

    def run(self, trial: Trial, seed: int) -> RunStore:
        return RunStore(self.root / "runs" / f"trial-{trial.number}-seed-{seed}")

    @contextmanager
    def writing(self) -> Iterator[None]:
        with claimed(self.root, self._lock, "sweep", "sweep.json"):
            yield

    def write_info(self, info: SweepInfo) -> None:
        self._lock.require()
        write_model(self.root / "sweep.json", info)

    def write_trial(self, trial: Trial) -> None:
        self._lock.require()
        write_model(self.root / "trials" / f"{trial.number:06d}.json", trial)

    def status(self) -> SweepStatus:
        if (info := self.info()) is None:
            raise UserError(f"there is no sweep at {self.root}")
        trials = self.trials()
        best = next(iter(ranked(trials, info.settings)), None)
        return SweepStatus(
            sweep=str(self.root),
            id=info.id,
            is_running=self._lock.has_holder(),
            objective=info.settings.objective,
            trials=trials,
            best=best.number if best else None,
            best_runs=[str(self.run(best, seed).root) for seed in best.scores] if best else [],
        )


def ranked(trials: list[Trial], settings: SweepConfig) -> list[Trial]:
    """The finished trials, best first; the earlier of equals."""
    sign = -1 if settings.direction == "maximize" else 1
    finished = [trial for trial in trials if trial.objective is not None]
    return sorted(finished, key=lambda trial: (sign * (trial.objective or 0), trial.number))


def scored_runs(root: Location) -> int:
    return sum(score is not None for trial in SweepStore(root).trials() for score in trial.scores.values())
