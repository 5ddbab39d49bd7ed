"""MLflow as a view of the run store."""

import json
from collections.abc import Sequence
from functools import partial
from typing import Self

from skerry.envs.terminal import TerminalError
from skerry.monitors.entries import Entry, eval_entry, step_entry, stored_entries
from skerry.monitors.mlflow_run import TABLES_TAG, MlflowRun, safe_name, tables_tag
from skerry.monitors.sender import Dropped
from skerry.records import EvalRecord, StepRecord
from skerry.store.run_store import RunStore

_LISTED_TABLES = 100


class MlflowMonitor:
    """MLflow cannot overwrite a value, so only the steps that it lacks are logged.

    Those include any that an earlier start failed to deliver.
    """

    name = "MLflow"

    def __init__(self, store: RunStore) -> None:
        resolved = store.config()
        assert resolved is not None
        self._settings, self._store = resolved.config.mlflow, store
        self._tables: list[str] | None = None
        self._run = MlflowRun(resolved, store.require_info().id, str(store.root))
        self.location = self._run.location if self._settings.enabled else None
        for entry in stored_entries(store) if self._settings.enabled else ():
            self._run.put(partial(self._log, entry))

    @property
    def url(self) -> str | None:
        return self._run.url

    def __enter__(self) -> Self:
        self._run.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        if isinstance(error, TerminalError):  # the step that failed has counters, but no record
            self._run.put(partial(self._run.log, [(n, error.step, v) for n, v in error.counters.items()]))
        self._run.close(kind)

    def log_step(self, record: StepRecord) -> None:
        self._run.put(partial(self._log, step_entry(self._store, record)))

    def log_evals(self, records: Sequence[EvalRecord]) -> None:
        for record in records:
            self._run.put(partial(self._log, eval_entry(self._store, record)))

    def _log(self, entry: Entry) -> None:
        # This metric's history tells which steps MLflow has. It goes last, as a long batch is sent in parts.
        run, marker = self._run, f"eval/{entry.env}/reward" if entry.env else "seconds"
        if run.has(marker, entry.step):
            return
        if self._tables is None:
            self._tables = [table["path"] for table in json.loads(run.first_tags.get(TABLES_TAG, "[]"))]
        failure = None
        if table := entry.samples(self._settings.samples):
            path = f"{safe_name(entry.table)}/step-{entry.step:06d}.json"
            try:
                run.log_table(path, **table)
                self._tables = list(dict.fromkeys([*self._tables, path]))[-_LISTED_TABLES:]
            except Exception as error:  # artifacts may have a store of their own, which refuses us
                failure = error
        names = sorted(entry.metrics, key=lambda name: name == marker)
        run.log([(n, entry.step, entry.metrics[n]) for n in names], tables_tag(self._tables), entry.time)
        if failure:
            raise Dropped from failure
