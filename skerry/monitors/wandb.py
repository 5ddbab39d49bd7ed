"""Weights & Biases as a view of the run store."""

import logging
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from skerry.config.monitors import WandbConfig
from skerry.home import home_folder
from skerry.monitors.entries import Entry, eval_entry, shown_settings, step_entry, stored_entries
from skerry.monitors.sender import Sender
from skerry.records import EvalRecord, StepRecord
from skerry.store.islands_store import ISLANDS_TAG
from skerry.store.run_store import RunStore
from skerry.store.sweep_store import SWEEP_TAG

logger = logging.getLogger(__name__)

# At exit Python waits for the client's helper process, for as long as that tries to start or finish a run.
_INIT_SECONDS, _FINISH_SECONDS = 20, 12
# The client would also send the command line, the terminal's output, the code and the machine's details.
# Those may hold private text, and to find the last it asks the cloud's metadata address.
_NOTHING_ELSE: dict[str, Any] = {
    "console": "off",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "sagemaker_disable": True,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class WandbMonitor:
    """The remote run has the id of ours. It takes only steps after its last, and gets those."""

    name = "W&B"
    url: str | None = None
    _run: Any = None
    _next_step: int  # as this start found it

    def __init__(self, store: RunStore) -> None:
        resolved = store.config()
        assert resolved is not None
        self._config, self._store, self._id = resolved.config, store, store.require_info().id
        self._settings = self._config.wandb or WandbConfig()
        self._sender = Sender(self.name, os.environ.get("WANDB_BASE_URL"), self._config.wandb is not None)
        self.location = f"project {self._settings.project}" if self._sender.is_on else None
        self._last_metrics: dict[str, float] = {}
        self._sender.put(self._connect)
        for entry in stored_entries(store) if self._sender.is_on else ():
            self._sender.put(partial(self._log, entry))

    def __enter__(self) -> Self:
        self._sender.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._sender.put(lambda: self._run.summary.update(self._last_metrics))
        self._sender.put(lambda: self._run.finish(exit_code=0 if kind is None else 1))
        self._sender.close()

    def log_step(self, record: StepRecord) -> None:
        self._sender.put(partial(self._log, step_entry(self._store, record)))

    def log_evals(self, records: Sequence[EvalRecord]) -> None:
        for record in records:
            self._sender.put(partial(self._log, eval_entry(self._store, record)))

    def _connect(self) -> None:
        if self._run is None:
            self._run = self._open()
        self._next_step, self.url = self._run.step, None if self._run.offline else self._run.url

    def _open(self) -> Any:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_SILENT", "true")
        import wandb

        config, settings = self._config, self._settings
        try:
            return wandb.init(
                id=self._id,
                name=config.name,
                project=settings.project,
                entity=settings.entity,
                tags=settings.tags,
                group=config.mlflow.tags.get(ISLANDS_TAG) or config.mlflow.tags.get(SWEEP_TAG),
                config=shown_settings(config),
                dir=home_folder(),
                mode="offline" if settings.offline else None,
                resume="allow",
                reinit="create_new",  # leaves the caller's own wandb run alone
                settings=wandb.Settings(
                    **_NOTHING_ELSE,
                    init_timeout=_INIT_SECONDS,
                    finish_timeout=_FINISH_SECONDS,
                    finish_timeout_raises=True,
                    stop_fn=partial(logger.warning, "W&B asks to stop this run. Training goes on."),
                ),
            )
        except Exception:
            # Its helper process would hold on to the id, and refuse every later try as "in use".
            wandb.setup().ensure_service().inform_finish(self._id)
            raise

    def _log(self, entry: Entry) -> None:
        import wandb

        self._last_metrics |= entry.metrics
        if entry.step >= self._next_step:
            row: dict[str, Any] = dict(entry.metrics)
            if table := entry.samples(self._settings.samples):
                row[entry.table] = wandb.Table(**table, allow_mixed_types=True)
            self._run.log(row, step=entry.step)
