"""A sweep as the parent of its trials' MLflow runs."""

import json
from typing import Self

from skerry.monitors.mlflow_run import MlflowRun, Point, tables_tag
from skerry.store.sweep_store import SWEEP_TAG, SweepInfo, SweepStatus, SweepStore


class MlflowSweepMonitor:
    def __init__(self, store: SweepStore, info: SweepInfo) -> None:
        self.run = MlflowRun(info.resolved, info.id, str(store.root))
        self.location = self.run.location

    def __enter__(self) -> Self:
        self.run.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.run.close(kind)

    def log_status(self, status: SweepStatus) -> None:
        self.run.put(lambda: self._log(status))

    def _log(self, status: SweepStatus) -> None:
        run, tags = self.run, tables_tag(["trials.json"])
        scored = [("objective", t.number, t.objective) for t in status.trials if t.objective is not None]
        points: list[Point] = [point for point in scored if not run.has(*point[:2])]
        if status.best is not None:
            best = status.trials[status.best]
            if not run.has("best_objective", len(scored)):
                points.append(("best_objective", len(scored), best.objective or 0.0))
            tags |= {"skerry.best_trial": str(best.number), "skerry.best_runs": " ".join(status.best_runs)}
            tags |= {f"best.{key}": json.dumps(value) for key, value in best.values.items()}
        keys = list(status.trials[0].values)
        rows = [
            [
                t.number,
                *(json.dumps(t.values[key]) for key in keys),
                t.objective,
                "; ".join(t.errors.values()),
            ]
            for t in status.trials
        ]
        run.log_table("trials.json", ["trial", *keys, "objective", "error"], rows)
        run.log(points, tags)
        run.adopt(SWEEP_TAG)
