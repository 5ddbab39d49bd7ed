"""A run of islands as the parent of its islands' MLflow runs."""

import time
from collections.abc import Iterable, Iterator
from typing import Self

from skerry.config.canonical import ResolvedConfig
from skerry.monitors.mlflow_run import MlflowRun, safe_name
from skerry.store.islands_status import RoundSummary, global_evals, read_islands_status
from skerry.store.islands_store import ISLANDS_TAG, IslandsStore

Point = tuple[str, int, float]


class MlflowIslandsMonitor:
    """An island's reward is drawn over its steps, and all else over rounds."""

    def __init__(self, store: IslandsStore, resolved: ResolvedConfig) -> None:
        self._store, self._id = store, store.require_info().id
        self._logged: dict[str, set[int]] = {}
        self._run = MlflowRun(resolved, self._id, str(store.root), self._logged.clear)
        self.location = self._run.location
        self._run.put(lambda: self._log(read_islands_status(store).rounds))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._run.put(lambda: self._log([]))
        self._run.put(lambda: self._run.adopt(ISLANDS_TAG))
        self._run.close(kind)

    def log_round(self, round: RoundSummary) -> None:
        self._run.put(lambda: self._log([round]))

    def _log(self, rounds: Iterable[RoundSummary]) -> None:
        from mlflow.entities import Metric

        points = [point for round in rounds for point in _points(round)]
        points += [(f"eval/{e.island}/{e.env}/reward", e.round, e.reward) for e in global_evals(self._store)]
        run, now, metrics = self._run, int(1000 * time.time()), []
        for name, step, value in points:
            if (key := safe_name(name)) not in self._logged:
                self._logged[key] = {metric.step for metric in run.client.get_metric_history(run.id, key)}
            if step not in self._logged[key]:
                self._logged[key].add(step)
                metrics.append(Metric(key, value, now, step))
        run.client.log_batch(run.id, metrics=metrics)


def _points(round: RoundSummary) -> Iterator[Point]:
    yield "broadcast_bytes", round.round, round.broadcast_bytes
    yield "merge_seconds", round.round, round.merge_seconds
    for name in round.steps:
        yield f"islands/{name}/wait_seconds", round.round, round.waits[name]
        yield f"islands/{name}/pushed_bytes", round.round, round.pushed_bytes[name]
        yield from ((f"islands/{name}/reward", step, reward) for step, reward in round.rewards[name].items())
