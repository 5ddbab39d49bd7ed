"""A sweep in progress: which runs to start next, and what became of the others."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from skerry.config.canonical import ResolvedConfig
from skerry.config.load import ConfigSource, Overrides, load_config, parse_overrides
from skerry.config.members import require_nothing_private
from skerry.config.schema import Config
from skerry.errors import UserError
from skerry.jobs.job import Job
from skerry.jobs.restarts import Restarts
from skerry.jobs.supervisor import Supervisor
from skerry.jobs.takeover import taking_over
from skerry.run.plan import Plan
from skerry.storage.location import Location, in_threads
from skerry.storage.locks import Superseded
from skerry.store.run_store import RunStore, newest_checkpoint
from skerry.store.status import read_status
from skerry.store.sweep_store import SWEEP_TAG, SweepInfo, SweepStore, Trial, ranked, scored_runs
from skerry.sweeps.objective import FINAL_REWARD, score
from skerry.sweeps.search import suggest, trial_count

# It takes the run's name, a key that is the same whenever this job is asked for, and the run's overrides.
StartRun = Callable[[str, str, dict[str, Any]], Job]

_START_SECONDS = 1800  # in which a run reads its data, before it takes its lock
_DEFINING = ("parameters", "search", "seeds", "objective", "direction")


@contextmanager
def open_sweep(
    config: Config, source: ConfigSource, overrides: Overrides, start: StartRun
) -> Iterator["Sweep"]:
    """However the block ends, the runs that it started are stopped."""
    if (settings := config.sweep) is None:
        raise UserError("the config has no [sweep] table, so there is nothing to search")
    if settings.objective == FINAL_REWARD and not any(env.eval_data for env in config.envs):
        raise UserError("a sweep compares held-out rewards, so it needs eval_data or another sweep.objective")
    require_nothing_private(config)
    shared = dict(parse_overrides(overrides))
    points = [suggest(settings, config.seed, number, []) for number in range(min(trial_count(settings), 20))]
    _require_one_valid(source, [shared | point for point in points])
    store = SweepStore(Location(config.store) / config.name)
    with store.writing():
        stored = store.info()
        resolved = Plan(config, stored.resolved.commit if stored else None).resolve("float32")
        info = SweepInfo(resolved=resolved, **({"id": stored.id} if stored else {}))
        if stored and (changes := _differences(stored.resolved, resolved)):
            if scored_runs(store.root):
                raise UserError(
                    f"{store.root} was run with other settings ({changes}); give this sweep a new name"
                )
            (store.root / "trials").remove()  # each run decides for itself whether it can go on
            info = SweepInfo(resolved=resolved)
        store.write_info(info)
        sweep = Sweep(store, info, shared, start)
        try:
            yield sweep
        except BaseException as error:
            if not isinstance(error, Superseded):  # else its runs are its successor's now
                sweep.stop()
            raise


def _require_one_valid(source: ConfigSource, candidates: list[dict[str, Any]]) -> None:
    """A bad value fails its own trial, but a misspelt key would fail them all."""
    for overrides in candidates[1:]:
        with suppress(UserError):
            load_config(source, overrides)
            return
    load_config(source, candidates[0])


def _differences(old: ResolvedConfig, new: ResolvedConfig) -> str:
    """Some of what may change when a run resumes would make trials incomparable."""

    def compared(resolved: ResolvedConfig) -> dict[str, Any]:
        config = resolved.config
        held_out = [resolved.contents.get(str(env.eval_data)) for env in config.envs]
        own = {f"sweep.{name}": getattr(config.sweep, name) for name in _DEFINING}
        return own | {"steps": config.steps, "eval": config.eval, "eval_data": held_out}

    before = compared(old)
    return "; ".join(
        [*new.differences(old), *(k for k, value in compared(new).items() if value != before[k])]
    )


class Sweep:
    def __init__(
        self, store: SweepStore, info: SweepInfo, overrides: dict[str, Any], start: StartRun
    ) -> None:
        self.store, self.info, self.trials = store, info, store.trials()
        self._config, self._settings = info.resolved.config, info.settings
        self._overrides, self._start = overrides, start
        self._running: dict[tuple[int, int], Supervisor] = {}
        self._ended_attempts: set[tuple[int, int, int]] = set()
        self._pruned: set[int] = set()
        for trial in self.trials:
            trial.errors = {}  # their cause may have been mended

    def run(self) -> Iterator[Trial]:
        """Each trial as it ends."""
        while self._fill():
            for (number, seed), supervisor in list(self._running.items()):
                trial = self.trials[number]
                state = supervisor.poll(self._shows_life(trial, seed, supervisor))
                if state.has_ended:
                    self._record(
                        trial, seed, None if state.phase == "finished" else state.detail or state.phase
                    )
                    del self._running[number, seed]
                    if not self._open_seeds(trial):
                        self._prune()
                        yield trial
            time.sleep(0.5 * bool(self._running))
        self._prune()

    def stop(self) -> None:
        in_threads(Supervisor.stop, self._running.values())

    def _open_seeds(self, trial: Trial) -> list[int]:
        return [seed for seed, score in trial.scores.items() if score is None and seed not in trial.errors]

    def _fill(self) -> bool:
        while len(self._running) < self._settings.max_concurrent:
            waiting = [
                (t, s) for t in self.trials for s in self._open_seeds(t) if (t.number, s) not in self._running
            ]
            if waiting:
                trial, seed = waiting[0]
                self._running[trial.number, seed] = self._supervise(trial, seed)
            elif (number := len(self.trials)) < trial_count(self._settings):
                values = suggest(self._settings, self._config.seed, number, self.trials)
                seeds = self._settings.seeds or [self._config.seed]
                self.trials.append(Trial(number=number, values=values, scores=dict.fromkeys(seeds)))
            else:
                break
        return bool(self._running)

    def _supervise(self, trial: Trial, seed: int) -> Supervisor:
        config, root = self._config, self.store.run(trial, seed).root
        own = {
            "name": root.name,
            "store": str(root.parent),
            "cache": config.cache or str(self.store.root.parent / ".cache"),
            "seed": seed,
            "placement.type": config.placement.type,
            f"mlflow.tags.{SWEEP_TAG}": self.info.id,
            "mlflow.tags.trial": str(trial.number),
        }
        pinned = {"revision": self.info.resolved.commit} if "model" not in trial.values else {}
        overrides = self._overrides | pinned | trial.values | own | {"sweep": None}

        def ask(number: int) -> Job:
            trial.launches[seed] = number
            self.store.write_trial(trial)
            return self._start(
                f"{config.name}/{root.name}", f"{self.info.id}/{root.name}/{number}", overrides
            )

        start = taking_over(ask, trial.launches.get(seed))
        restarts = Restarts(config.placement.max_restarts, partial(newest_checkpoint, root))
        return Supervisor(f"The run {root.name}", start, config.placement, restarts, _START_SECONDS)

    def _shows_life(self, trial: Trial, seed: int, supervisor: Supervisor) -> bool:
        run = self.store.run(trial, seed)
        try:
            if run.has_writer():
                return True
            attempt = run.last_attempt()
        except OSError:  # a store that is down says nothing against the run
            return True
        if (
            attempt
            and attempt.state != "running"
            and (trial.number, seed, attempt.number) not in self._ended_attempts
        ):
            self._ended_attempts.add((trial.number, seed, attempt.number))
            supervisor.allow_start()  # as after the loss of its trainer
        return False

    def _record(self, trial: Trial, seed: int, problem: str | None) -> None:
        run = self.store.run(trial, seed)
        if problem := problem or self._why_incomparable(run):
            trial.errors[seed] = problem
        else:
            try:
                trial.scores[seed] = score(read_status(run), self._settings.objective)
            except UserError as error:
                if not scored_runs(self.store.root):  # the other trials would train in vain
                    raise UserError(
                        f"sweep.objective: trial {trial.number} has finished, but {error}"
                    ) from None
                trial.errors[seed] = str(error)
        self.store.write_trial(trial)

    def _why_incomparable(self, run: RunStore) -> str | None:
        ours, theirs = self.info.resolved.contents, run.config()
        if theirs is None or read_status(run).step != theirs.config.steps:
            return "its run has not ended at its last step"
        changed = [name for name, content in theirs.contents.items() if ours.get(name, content) != content]
        return f"{changed[0]} has changed since the sweep began" if changed else None

    def _prune(self) -> None:
        """A trial that failed keeps what it has, to go on from when the sweep is run again."""
        for trial in ranked(self.trials, self._settings)[self._settings.keep :]:
            if trial.number not in self._pruned:
                for seed in trial.scores:
                    self.store.run(trial, seed).remove_weights()
                self._pruned.add(trial.number)
