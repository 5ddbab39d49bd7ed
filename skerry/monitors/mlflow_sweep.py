"""A sweep as the parent of its trials' MLflow runs."""

import json
import time
from typing import Self

from skerry.monitors.mlflow_run import MlflowRun, safe_name
from skerry.store.sweep_store import SWEEP_TAG, SweepInfo, SweepStatus, SweepStore


class MlflowSweepMonitor:
    def __init__(self, store: SweepStore, info: SweepInfo) -> None:
        self._run = MlflowRun(info.resolved, info.id, str(store.root), on_failure=lambda: None)
        self.location = self._run.location

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._run.close(kind)

    def log_status(self, status: SweepStatus) -> None:
        self._run.put(lambda: self._log(status))

    def _log(self, status: SweepStatus) -> None:
        from mlflow.entities import Metric, RunTag

        run, now = self._run, int(1000 * time.time())
        logged = {metric.step for metric in run.client.get_metric_history(run.id, "objective")}
        metrics = [
            Metric("objective", trial.objective, now, trial.number)
            for trial in status.trials
            if trial.objective is not None and trial.number not in logged
        ]
        tags = {"mlflow.loggedArtifacts": json.dumps([{"path": "trials.json", "type": "table"}])}
        if status.best is not None:
            best = status.trials[status.best]
            metrics.append(Metric("best_objective", best.objective or 0.0, now, len(logged) + len(metrics)))
            tags |= {"skerry.best_trial": str(best.number), "skerry.best_runs": " ".join(status.best_runs)}
            tags |= {safe_name(f"best.{key}"): json.dumps(value) for key, value in best.values.items()}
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
        run.client.log_dict(
            run.id, {"columns": ["trial", *keys, "objective", "error"], "data": rows}, "trials.json"
        )
        run.client.log_batch(run.id, metrics=metrics, tags=[RunTag(*tag) for tag in tags.items()])
        run.adopt(SWEEP_TAG)
