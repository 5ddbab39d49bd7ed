"""MLflow as a view of the run store."""

import json
import logging
import os
import queue
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Self

from skerry.config.schema import Config
from skerry.envs.terminal import TerminalError
from skerry.errors import UserError, describe
from skerry.home import home_folder, migrating
from skerry.monitors.samples import sample_items, sample_table
from skerry.records import EvalRecord, StepRecord
from skerry.store.run_store import RunStore
from skerry.terminal import without_credentials

logger = logging.getLogger(__name__)

RUN_ID_TAG = "skerry.run_id"
_LISTED_TABLES = 100  # MLflow draws only the tables that one tag lists, and a tag's length is limited
_CLOSE_SECONDS = 15  # without progress


def embedded_database() -> Path:
    return home_folder() / "mlflow.db"


def open_client(uri: str | None) -> Any:
    """A client of the server at `uri`, or of the embedded database."""
    from mlflow import MlflowClient

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    # Else MLflow makes an artifact folder in the working directory.
    os.environ.setdefault("_MLFLOW_SERVER_ARTIFACT_ROOT", str(home_folder() / "artifacts"))
    with nullcontext() if uri else migrating(embedded_database()):
        client = MlflowClient(uri or f"sqlite:///{embedded_database()}")
        client.search_experiments(max_results=1)
    return client


class MlflowMonitor:
    """Logs from its own thread, so a server that is slow or down never holds a run up.

    MLflow cannot overwrite a value, so only the steps that it lacks are logged. Those include any that an
    earlier start failed to deliver.
    """

    def __init__(self, config: Config, store: RunStore) -> None:
        self._config, self._store = config, store
        self._uri = os.environ.get("MLFLOW_TRACKING_URI")
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._progress_at = time.monotonic()
        self._thread = threading.Thread(target=self._work, name="skerry-mlflow", daemon=True)
        self._client: Any = None
        self._tables: list[str] = []
        self._logged: dict[str, set[int]] = {}
        if config.mlflow.enabled:
            self._put(self._connect)
            for record in store.history.steps():
                self.log_step(record)
            self.log_evals(store.history.evals())
            self._thread.start()

    @property
    def location(self) -> str:
        if not self._config.mlflow.enabled:
            return "off"
        return without_credentials(self._uri) if self._uri else f"sqlite:///{embedded_database()}"

    def log_step(self, record: StepRecord) -> None:
        metrics = record.model_dump(exclude={"step", "metrics"}, exclude_none=True) | record.metrics
        episodes = partial(self._store.history.rollouts, record.step)
        self._put(partial(self._log, record.step, metrics, "seconds", "samples", episodes))

    def log_evals(self, records: Sequence[EvalRecord]) -> None:
        for record in records:
            values = record.metrics | record.model_dump(
                exclude={"step", "env", "basis", "metrics"}, exclude_none=True
            )
            metrics = {f"eval/{record.env}/{name}": value for name, value in values.items()}
            key, episodes = f"eval/{record.env}/reward", partial(self._eval_episodes, record)
            self._put(partial(self._log, record.step, metrics, key, f"evals/{_name(record.env)}", episodes))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if not self._thread.is_alive():
            return
        status = "FINISHED" if kind is None else "FAILED" if issubclass(kind, Exception) else "KILLED"
        if isinstance(error, TerminalError):  # the step that failed has counters, but no record
            for name, value in error.counters.items():
                self._put(
                    lambda n=name, v=value: self._client.log_metric(self._run_id, n, v, step=error.step)
                )
        self._put(lambda: self._client.set_terminated(self._run_id, status))
        self._jobs.put(None)
        self._closing.set()
        self._progress_at = time.monotonic()
        while self._thread.is_alive() and time.monotonic() < self._progress_at + _CLOSE_SECONDS:
            self._thread.join(0.05)
        if not self._jobs.empty():
            logger.warning("MLflow lacks some of this run. The same command again sends it.")

    def _put(self, job: Any) -> None:
        if self._config.mlflow.enabled:
            self._jobs.put(job)

    def _work(self) -> None:
        while job := self._jobs.get():
            pause = 1
            while True:
                was_closing = self._closing.is_set()
                try:
                    job()
                    break
                except Exception as error:
                    if pause == 1:
                        problem = describe(error).replace(self._uri or self.location, self.location)
                        logger.warning("MLflow at %s failed (%s). Training goes on.", self.location, problem)
                    if was_closing:
                        return
                    self._logged.clear()  # the failed call may have been applied
                    self._closing.wait(pause := min(2 * pause, 60))
            self._progress_at = time.monotonic()

    def _connect(self) -> None:
        from mlflow.entities import Param

        self._client = client = open_client(self._uri)
        info, experiment = self._store.require_info(), self._experiment_id()
        found = client.search_runs([experiment], f"tags.`{RUN_ID_TAG}` = '{info.id}'", max_results=1)
        tags = {RUN_ID_TAG: info.id, "skerry.store": str(self._store.root)}
        run = found[0] if found else client.create_run(experiment, tags=tags, run_name=self._config.name)
        self._run_id = run.info.run_id
        self._tables = [t["path"] for t in json.loads(run.data.tags.get("mlflow.loggedArtifacts", "[]"))]
        client.update_run(self._run_id, status="RUNNING")
        settings = dict(_flatten(self._config.model_dump(mode="json", exclude_none=True)))
        client.log_batch(
            self._run_id, params=[Param(k, v) for k, v in settings.items() if k not in run.data.params]
        )
        for key, value in settings.items():
            if run.data.params.get(key, value) != value or f"now.{key}" in run.data.tags:
                client.set_tag(self._run_id, f"now.{key}", value)

    def _experiment_id(self) -> str:
        name = self._config.mlflow.experiment
        if experiment := self._client.get_experiment_by_name(name):
            if experiment.lifecycle_stage == "deleted":
                raise UserError(f"its experiment {name!r} is deleted; restore it or set mlflow.experiment")
            return experiment.experiment_id
        location = None if self._uri else (home_folder() / "artifacts").as_uri()
        try:
            return self._client.create_experiment(name, artifact_location=location)
        except Exception:
            if experiment := self._client.get_experiment_by_name(name):  # another run made it just now
                return experiment.experiment_id
            raise

    def _log(self, step: int, metrics: dict[str, float], key: str, folder: str, episodes: Any) -> None:
        """`key` is the metric whose history tells which steps MLflow has."""
        from mlflow.entities import Metric, RunTag

        client, key = self._client, _name(key)
        if key not in self._logged:
            self._logged[key] = {metric.step for metric in client.get_metric_history(self._run_id, key)}
        if step in self._logged[key]:
            return
        if table := self._table(episodes):
            path = f"{folder}/step-{step:06d}.json"
            client.log_dict(self._run_id, table, path)
            self._tables = list(dict.fromkeys([*self._tables, path]))[-_LISTED_TABLES:]
        listed = [{"path": path, "type": "table"} for path in self._tables]
        while len(json.dumps(listed)) > 7900:
            del listed[0]
        now = int(1000 * time.time())
        values = {_name(name): value for name, value in metrics.items()}
        client.log_batch(
            self._run_id,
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


def _name(name: str) -> str:
    """A name that MLflow accepts, which is also a safe path."""
    parts = re.sub(r"[^\w. /-]", "_", name.replace("@", "_at_"))[:240].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(item, f"{key}.{name}" if key else str(name))
    else:
        yield _name(key), str(value)[:6000]
