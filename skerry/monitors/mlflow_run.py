"""One MLflow run, and what MLflow accepts in it."""

import json
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from skerry.config.canonical import ResolvedConfig
from skerry.errors import UserError
from skerry.hashing import digest
from skerry.home import home_folder, migrating
from skerry.monitors.entries import shown_settings
from skerry.monitors.sender import Dropped, Job, Sender
from skerry.store.islands_store import ISLANDS_TAG
from skerry.store.sweep_store import SWEEP_TAG
from skerry.terminal import printable, without_credentials

Point = tuple[str, int, float]  # a metric's name, a step and a value

RUN_ID_TAG = "skerry.run_id"
PARENT_TAG = "mlflow.parentRunId"
TABLES_TAG = "mlflow.loggedArtifacts"
_KEY_LENGTH, _PARAM_LENGTH, _TAG_LENGTH = 240, 6000, 8000  # a key has 250, with room for `now.`
_PAGE_RUNS = 1000
_FIRST_PAGE = "model-metrics?workflowType=machine_learning"  # the curves, and not the view for traces
_REFUSALS = ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST")  # as for a run that someone has deleted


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
    """Its jobs may use `client`, `id` and `first_tags`."""

    client: Any
    id: str
    first_tags: dict[str, str]  # as this start found them
    url: str | None = None  # of its page, once it exists; only the fragment if MLflow is embedded

    def __init__(self, resolved: ResolvedConfig, run_id: str, store: str) -> None:
        self._resolved, self._config, self._run_id, self._store = resolved, resolved.config, run_id, store
        self._uri = os.environ.get("MLFLOW_TRACKING_URI")
        self._steps: dict[str, set[int]] = {}  # that MLflow has, of the metrics that were asked about
        address = self._uri or f"sqlite:///{embedded_database()}"
        self._sender = Sender("MLflow", address, self._config.mlflow.enabled)
        self.location = without_credentials(address) if self._sender.is_on else "off"
        self._sender.put(self._connect)

    def start(self) -> None:
        self._sender.start()

    def put(self, job: Job) -> None:
        self._sender.put(partial(self._attempt, job))

    def close(self, kind: type[BaseException] | None) -> None:
        status = "FINISHED" if kind is None else "FAILED" if issubclass(kind, Exception) else "KILLED"
        self.put(lambda: self.client.set_terminated(self.id, status))
        self._sender.close()

    def has(self, name: str, step: int) -> bool:
        if name not in self._steps:
            history = self.client.get_metric_history(self.id, safe_name(name))
            self._steps[name] = {metric.step for metric in history}
        return step in self._steps[name]

    def log(self, points: Sequence[Point], tags: Mapping[str, str] = {}, at: float | None = None) -> None:
        """MLflow drops a point that it has with the same time, so with `at` a retry adds none twice."""
        from mlflow.entities import Metric, RunTag

        milliseconds = int(1000 * (at or time.time()))
        self.client.log_batch(
            self.id,
            metrics=[Metric(safe_name(name), value, milliseconds, step) for name, step, value in points],
            tags=[RunTag(*tag) for tag in _safe_tags(tags).items()],
            synchronous=True,  # else MLFLOW_ENABLE_ASYNC_LOGGING would hide failures
        )
        for name, step, _ in points:
            self._steps.get(name, set()).add(step)

    def log_table(self, path: str, columns: Sequence[str], data: Sequence[Sequence[Any]]) -> None:
        """Not the client's `log_table`, which downloads a table again to append to it."""
        names = [name.replace(".", "/") for name in columns]  # the UI leaves a column with a dot empty
        self.client.log_dict(self.id, {"columns": names, "data": data}, path)

    def search(self, tag: str, value: str) -> list[Any]:
        find = partial(self.client.search_runs, [self._experiment], f"tags.`{tag}` = '{value}'")
        runs = [*(page := find(max_results=_PAGE_RUNS))]
        while page.token:
            runs += (page := find(max_results=_PAGE_RUNS, page_token=page.token))
        return runs

    def adopt(self, tag: str) -> None:
        """Nest the runs that name this one under `tag`, but started while MLflow lacked it."""
        for child in self.search(tag, self._run_id):
            if PARENT_TAG not in child.data.tags:
                self.client.set_tag(child.info.run_id, PARENT_TAG, self.id, synchronous=True)

    def _attempt(self, job: Job) -> None:
        try:
            job()
        except Exception as error:
            if getattr(error, "error_code", None) in _REFUSALS:
                raise Dropped from error
            self._steps.clear()  # the failed call may have been applied
            raise

    def _connect(self) -> None:
        from mlflow.entities import Param, RunTag

        self.client = client = open_client(self._uri)
        self._experiment = self._experiment_id()
        tags = self._config.mlflow.tags | _provenance(self._resolved)
        tags |= {RUN_ID_TAG: self._run_id} | (
            {} if self._config.is_private else {"skerry.store": self._store}
        )
        parent_id = tags.get(ISLANDS_TAG) or tags.get(SWEEP_TAG)
        for parent in self.search(RUN_ID_TAG, parent_id) if parent_id else ():
            tags[PARENT_TAG] = parent.info.run_id
        tags = _safe_tags(tags)
        found = self.search(RUN_ID_TAG, self._run_id)
        run = (
            found[0] if found else client.create_run(self._experiment, tags=tags, run_name=self._config.name)
        )
        self.id, self.first_tags = run.info.run_id, run.data.tags
        client.update_run(self.id, status="RUNNING")
        settings = dict(_flatten(shown_settings(self._config)))
        # These are the run's name and tags, and would take the first places in a comparison of trials.
        settings = {k: v for k, v in settings.items() if k != "name" and not k.startswith("mlflow.tags.")}
        for key, value in settings.items():
            if run.data.params.get(key, value) != value or f"now.{key}" in run.data.tags:
                tags[f"now.{key}"] = value
        client.log_batch(
            self.id,
            params=[Param(k, v) for k, v in settings.items() if k not in run.data.params],
            tags=[RunTag(k, v) for k, v in tags.items() if run.data.tags.get(k) != v],
            synchronous=True,
        )
        page = f"#/experiments/{self._experiment}/runs/{self.id}/{_FIRST_PAGE}"
        if not (self._config.mlflow.ui_url or self._uri):
            self.url = page
        elif (server := self._config.mlflow.ui_url or self.location).startswith("http"):  # not a database
            self.url = f"{server.rstrip('/')}/{page}"

    def _experiment_id(self) -> str:
        name = self._config.mlflow.experiment
        if experiment := self.client.get_experiment_by_name(name):
            if experiment.lifecycle_stage == "deleted":
                raise UserError(f"its experiment {name!r} is deleted; restore it or set mlflow.experiment")
            return experiment.experiment_id
        location = None if self._uri else (home_folder() / "artifacts").as_uri()
        try:
            # Without the tag, the UI has to guess whether it holds runs or traces.
            kind = {"mlflow.experimentKind": "custom_model_development"}
            return self.client.create_experiment(name, artifact_location=location, tags=kind)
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
    """A name that MLflow accepts, and a safe path. A hash keeps apart those that had to be changed."""
    name = name.replace("@", "_at_")
    parts = re.sub(r"[^\w. /-]", "_", name)[: _KEY_LENGTH - 8].split("/")
    safe = "/".join(part if part.strip(".") else "_" for part in parts)
    return safe if safe == name else f"{safe}-{digest('name', ascii(name))[:6]}"


def tables_tag(paths: Sequence[str]) -> dict[str, str]:
    """MLflow draws only the tables that this tag lists, so it has the last ones that fit."""
    listed = [{"path": path, "type": "table"} for path in paths]
    while len(text := json.dumps(listed)) > _TAG_LENGTH:
        del listed[0]
    return {TABLES_TAG: text}


def _safe_tags(tags: Mapping[str, str]) -> dict[str, str]:
    return {safe_name(name): printable(value)[:_TAG_LENGTH] for name, value in tags.items()}


def _flatten(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) or (isinstance(value, list) and value and isinstance(value[0], dict)):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flatten(item, f"{key}.{name}" if key else str(name))
    else:
        yield safe_name(key), printable(str(value))[:_PARAM_LENGTH]  # PostgreSQL refuses a NUL
