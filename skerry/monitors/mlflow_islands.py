"""A run of islands as the parent of its islands' MLflow runs."""

from collections.abc import Iterable, Iterator
from typing import Self

from skerry.config.canonical import ResolvedConfig
from skerry.monitors.mlflow_run import MlflowRun, Point
from skerry.store.islands_status import RoundSummary, global_evals, read_islands_status
from skerry.store.islands_store import ISLANDS_TAG, IslandsStore


class MlflowIslandsMonitor:
    """An island's reward is drawn over its steps, and all else over rounds."""

    def __init__(self, store: IslandsStore, resolved: ResolvedConfig) -> None:
        self._store, self._id = store, store.require_info().id
        self.run = MlflowRun(resolved, self._id, str(store.root))
        self.location = self.run.location
        self.run.put(lambda: self._log(read_islands_status(store).rounds))

    def __enter__(self) -> Self:
        self.run.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.run.put(lambda: self._log([]))
        self.run.put(lambda: self.run.adopt(ISLANDS_TAG))
        self.run.close(kind)

    def log_round(self, round: RoundSummary) -> None:
        self.run.put(lambda: self._log([round]))

    def _log(self, rounds: Iterable[RoundSummary]) -> None:
        points = [point for round in rounds for point in _points(round)]
        points += [(f"eval/{e.island}/{e.env}/reward", e.round, e.reward) for e in global_evals(self._store)]
        new = {point[:2]: point for point in points if not self.run.has(*point[:2])}
        self.run.log(list(new.values()))


def _points(round: RoundSummary) -> Iterator[Point]:
    yield "broadcast_bytes", round.round, round.broadcast_bytes
    yield "merge_seconds", round.round, round.merge_seconds
    for name in round.steps:
        yield f"islands/{name}/wait_seconds", round.round, round.waits[name]
        yield f"islands/{name}/pushed_bytes", round.round, round.pushed_bytes[name]
        yield from ((f"islands/{name}/reward", step, reward) for step, reward in round.rewards[name].items())
