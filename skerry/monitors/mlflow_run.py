"""One MLflow run, written to from a thread, so that a server that is slow or down holds nothing up."""

import logging
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from skerry.config.canonical import ResolvedConfig
from skerry.errors import UserError, describe
from skerry.hashing import digest
from skerry.home import home_folder, migrating
from skerry.store.islands_store import ISLANDS_TAG
from skerry.store.sweep_store import SWEEP_TAG
from skerry.terminal import without_credentials

logger = logging.getLogger(__name__)

RUN_ID_TAG = "skerry.run_id"
PARENT_TAG = "mlflow.parentRunId"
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


class MlflowRun:
    """Its jobs run in order, each until it succeeds. They may use `client`, `id` and `first_tags`."""

    client: Any
    id: str
    first_tags: dict[str, str]  # as this start found them

    def __init__(
        self, resolved: ResolvedConfig, run_id: str, store: str, on_failure: Callable[[], None]
    ) -> None:
        self._resolved, self._config, self._on_failure = resolved, resolved.config, on_failure
        self._run_id, self._store = run_id, store
        self._uri = os.environ.get("MLFLOW_TRACKING_URI")
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._progress_at = time.monotonic()
        self._thread = threading.Thread(target=self._work, name="skerry-mlflow", daemon=True)
        if self._config.mlflow.enabled:
            self.put(self._connect)
            self._thread.start()

    @property
    def location(self) -> str:
        if not self._config.mlflow.enabled:
            return "off"
        return without_credentials(self._uri) if self._uri else f"sqlite:///{embedded_database()}"

    def search(self, tag: str, value: str) -> list[Any]:
        return list(self.client.search_runs([self._experiment], f"tags.`{tag}` = '{value}'"))

    def adopt(self, tag: str) -> None:
        """Nest the runs that name this one under `tag`, but started while MLflow lacked it."""
        for child in self.search(tag, self._run_id):
            if PARENT_TAG not in child.data.tags:
                self.client.set_tag(child.info.run_id, PARENT_TAG, self.id)

    def close(self, kind: type[BaseException] | None) -> None:
        if not self._thread.is_alive():
            return
        status = "FINISHED" if kind is None else "FAILED" if issubclass(kind, Exception) else "KILLED"
        self.put(lambda: self.client.set_terminated(self.id, status))
        self._jobs.put(None)
        self._closing.set()
        self._progress_at = time.monotonic()
        while self._thread.is_alive() and time.monotonic() < self._progress_at + _CLOSE_SECONDS:
            self._thread.join(0.05)
        if not self._jobs.empty():
            logger.warning("MLflow lacks some of this run. The same command again sends it.")

    def put(self, job: Any) -> None:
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
                    self._on_failure()  # the failed call may have been applied
                    self._closing.wait(pause := min(2 * pause, 60))
            self._progress_at = time.monotonic()

    def _connect(self) -> None:
        from mlflow.entities import Param, RunTag

        self.client = client = open_client(self._uri)
        self._experiment = self._experiment_id()
        tags = self._config.mlflow.tags | _provenance(self._resolved)
        tags |= {RUN_ID_TAG: self._run_id, "skerry.store": self._store}
        parent_id = tags.get(ISLANDS_TAG) or tags.get(SWEEP_TAG)
        for parent in self.search(RUN_ID_TAG, parent_id) if parent_id else ():
            tags[PARENT_TAG] = parent.info.run_id
        tags = {safe_name(name): value for name, value in tags.items()}
        found = self.search(RUN_ID_TAG, self._run_id)
        run = (
            found[0] if found else client.create_run(self._experiment, tags=tags, run_name=self._config.name)
        )
        self.id, self.first_tags = run.info.run_id, run.data.tags
        client.update_run(self.id, status="RUNNING")
        settings = dict(_flatten(self._config.model_dump(mode="json", exclude_none=True)))
        for key, value in settings.items():
            if run.data.params.get(key, value) != value or f"now.{key}" in run.data.tags:
                tags[f"now.{key}"] = value
        client.log_batch(
            self.id,
            params=[Param(k, v) for k, v in settings.items() if k not in run.data.params],
            tags=[RunTag(k, v) for k, v in tags.items() if run.data.tags.get(k) != v],
        )

    def _experiment_id(self) -> str:
        name = self._config.mlflow.experiment
        if experiment := self.client.get_experiment_by_name(name):
            if experiment.lifecycle_stage == "deleted":
                raise UserError(f"its experiment {name!r} is deleted; restore it or set mlflow.experiment")
            return experiment.experiment_id
        location = None if self._uri else (home_folder() / "artifacts").as_uri()
        try:
            return self.client.create_experiment(name, artifact_location=location)
        except Exception:
            if experiment := self.client.get_experiment_by_name(name):  # another run made it just now
                return experiment.experiment_id
            raise


def _provenance(resolved: ResolvedConfig) -> dict[str, str]:
    """Two runs' rewards can be compared where these agree."""
    contents, envs = resolved.contents, resolved.config.envs
    data = [[contents.get(str(source)) for source in (env.data, env.eval_data)] for env in envs]
    rewards = [env["rewards"] for env in resolved.canonical("drop")["envs"] if "rewards" in env]
    return {
        "skerry.model_revision": resolved.commit or contents[resolved.config.model],
        "skerry.data_sha256": digest("data", data),
        "skerry.rewards_sha256": digest("rewards", rewards),
    }


def safe_name(name: str) -> str:
    """A name that MLflow accepts, which is also a safe path."""
    parts = re.sub(r"[^\w. /-]", "_", name.replace("@", "_at_"))[:240].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(item, f"{key}.{name}" if key else str(name))
    else:
        yield safe_name(key), str(value)[:6000]
