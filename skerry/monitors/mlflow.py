"""MLflow as a view of the run store."""

import json
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from skerry.envs.terminal import TerminalError
from skerry.monitors.mlflow_run import MlflowRun, safe_name
from skerry.monitors.samples import sample_items, sample_table
from skerry.records import EvalRecord, StepRecord
from skerry.store.run_store import RunStore

_LISTED_TABLES = 100  # MLflow draws only the tables that one tag lists, and a tag's length is limited


class MlflowMonitor:
    """MLflow cannot overwrite a value, so only the steps that it lacks are logged.

    Those include any that an earlier start failed to deliver.
    """

    def __init__(self, store: RunStore) -> None:
        resolved = store.config()
        assert resolved is not None
        self._config, self._store = resolved.config, store
        self._tables: list[str] | None = None
        self._logged: dict[str, set[int]] = {}
        self._run = MlflowRun(resolved, store.require_info().id, str(store.root), self._logged.clear)
        self.location = self._run.location
        if self._config.mlflow.enabled:
            for record in store.history.steps():
                self.log_step(record)
            self.log_evals(store.history.evals())

    def log_step(self, record: StepRecord) -> None:
        metrics = record.model_dump(exclude={"step", "metrics"}, exclude_none=True) | record.metrics
        episodes = partial(self._store.history.rollouts, record.step)
        self._run.put(partial(self._log, record.step, metrics, "seconds", "samples", episodes))

    def log_evals(self, records: Sequence[EvalRecord]) -> None:
        for record in records:
            values = record.metrics | record.model_dump(
                exclude={"step", "env", "basis", "metrics"}, exclude_none=True
            )
            metrics = {f"eval/{record.env}/{name}": value for name, value in values.items()}
            key, episodes = f"eval/{record.env}/reward", partial(self._eval_episodes, record)
            self._run.put(
                partial(self._log, record.step, metrics, key, f"evals/{safe_name(record.env)}", episodes)
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if isinstance(error, TerminalError):  # the step that failed has counters, but no record
            for name, value in error.counters.items():
                self._run.put(partial(self._log_counter, name, value, error.step))
        self._run.close(kind)

    def _log_counter(self, name: str, value: float, step: int) -> None:
        self._run.client.log_metric(self._run.id, name, value, step=step)

    def _log(self, step: int, metrics: dict[str, float], key: str, folder: str, episodes: Any) -> None:
        """`key` is the metric whose history tells which steps MLflow has."""
        from mlflow.entities import Metric, RunTag

        client, key = self._run.client, safe_name(key)
        if self._tables is None:
            self._tables = [
                t["path"] for t in json.loads(self._run.first_tags.get("mlflow.loggedArtifacts", "[]"))
            ]
        if key not in self._logged:
            self._logged[key] = {metric.step for metric in client.get_metric_history(self._run.id, key)}
        if step in self._logged[key]:
            return
        if table := self._table(episodes):
            path = f"{folder}/step-{step:06d}.json"
            client.log_dict(self._run.id, table, path)
            self._tables = list(dict.fromkeys([*self._tables, path]))[-_LISTED_TABLES:]
        listed = [{"path": path, "type": "table"} for path in self._tables]
        while len(json.dumps(listed)) > 7900:
            del listed[0]
        now = int(1000 * time.time())
        values = {safe_name(name): value for name, value in metrics.items()}
        client.log_batch(
            self._run.id,
            metrics=[Metric(name, value, now, step) for name, value in values.items()],
            tags=[RunTag("mlflow.loggedArtifacts", json.dumps(listed))],
        )
        self._logged[key].add(step)

    def _eval_episodes(self, record: EvalRecord) -> list[dict[str, Any]]:
        return [row for row in self._store.history.eval_rollouts(record.step) if row["env"] == record.env]

    def _table(self, episodes: Any) -> dict[str, Any] | None:
        try:
            return sample_table(sample_items(episodes(), self._config.mlflow.samples))
        except FileNotFoundError:  # users may delete old rollouts
            return None
