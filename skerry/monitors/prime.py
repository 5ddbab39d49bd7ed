"""Prime Intellect's platform as a view of the run store."""

import atexit
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

from pydantic import BaseModel

from skerry.config.monitors import PrimeConfig
from skerry.errors import Damaged
from skerry.hashing import digest
from skerry.monitors.entries import Entry, eval_entry, shown_settings, step_entry, stored_entries
from skerry.monitors.sender import Dropped, Sender
from skerry.records import EvalRecord, StepRecord
from skerry.storage.documents import read_model, write_model
from skerry.store.run_store import RunStore


class _Remote(BaseModel):
    """The platform chooses its ids, and its client can neither search nor read, so the store remembers."""

    owner: tuple[str, str]  # our run's id, and the team
    id: str
    step: int = 0  # the last that it has


class PrimeMonitor:
    """An external training run. Its client drops what it fails to send, so each part is checked."""

    name = "Prime"
    url: str | None = None
    _run: Any

    def __init__(self, store: RunStore) -> None:
        resolved = store.config()
        assert resolved is not None
        self._config, self._store, self._file = resolved.config, store, store.root / "prime.json"
        self._settings = self._config.prime or PrimeConfig()
        self._id, self._team = (
            store.require_info().id,
            self._settings.team_id or os.getenv("PRIME_TEAM_ID", ""),
        )
        self._sender = Sender(self.name, os.environ.get("PRIME_API_BASE_URL"), self._config.prime is not None)
        self.location = f"team {self._team}" if self._sender.is_on else None
        self._last_metrics: dict[str, float] = {}
        self._row: dict[str, float] = {}
        self._remote: _Remote | None = None
        if self._sender.is_on:
            with suppress(Damaged):
                stored = read_model(self._file, _Remote)
                self._remote = stored if stored and stored.owner == (self._id, self._team) else None
            self._sender.put(self._connect)
            for entry in stored_entries(store):
                self._log(entry, is_new=not self._remote or entry.step >= self._remote.step)

    def __enter__(self) -> Self:
        self._sender.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Without the error's text, which may quote a task.
        status = "completed" if kind is None else "failed" if issubclass(kind, Exception) else "cancelled"
        self._sender.put(lambda: self._run.finish(self._last_metrics, status=status))
        self._sender.close()

    def log_step(self, record: StepRecord) -> None:
        self._log(step_entry(self._store, record))

    def log_evals(self, records: Sequence[EvalRecord]) -> None:
        for record in records:
            self._log(eval_entry(self._store, record))

    def _log(self, entry: Entry, is_new: bool = True) -> None:
        self._last_metrics |= entry.metrics
        # The platform keeps one row a step, so an evaluation's has the step's figures again.
        earlier = self._row if self._row.get("step") == entry.step else {"step": entry.step}
        self._row = earlier | entry.metrics
        if is_new:
            self._sender.put(partial(self._send_metrics, entry.step, self._row))
            self._sender.put(partial(self._send_samples, entry))

    def _connect(self) -> None:
        import prime_runs

        logging.getLogger("prime_runs").setLevel(logging.ERROR)
        config = self._config
        self._run = prime_runs.init(
            kind="train",
            id=self._remote.id if self._remote else None,
            name=config.name,
            model=config.model,
            framework="skerry",
            config=shown_settings(config),
            team_id=self._team,
            training=prime_runs.TrainingSpec(
                config.steps, config.groups_per_step * config.group_size, config.group_size
            ),
            on_error="raise",
        )
        self._remote = self._remote or _Remote(owner=(self._id, self._team), id=self._run.id)
        self.url = self._run.url
        # With the platform down, that hook would keep the process from ending for minutes.
        atexit.unregister(self._run._atexit_hook)
        write_model(self._file, self._remote)

    def _send_metrics(self, step: int, row: dict[str, float]) -> None:
        from prime_runs.exceptions import APIError, is_record_rejection

        for sink in self._run._metrics_worker.sinks:  # after one 500 the client would never send again
            sink.enabled = True
        try:
            self._send(partial(self._run.log_metrics, row))
        except APIError as error:
            if is_record_rejection(error):
                raise Dropped from error
            raise
        assert self._remote
        self._remote.step = step
        write_model(self._file, self._remote)

    def _send_samples(self, entry: Entry) -> None:
        """They go to another service, and are not tried again, as the metrics wait behind them."""
        if table := entry.samples(self._settings.samples):
            rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
            episodes = [_episode(self._id, entry, number, row) for number, row in enumerate(rows)]
            try:
                self._send(partial(self._run.log_episodes, episodes))
            except Exception as error:
                raise Dropped from error

    def _send(self, enqueue: Callable[[], object]) -> None:
        lost = self._run.failed_records
        enqueue()
        self._run.flush(timeout=None)
        if self._run.failed_records != lost:
            raise ConnectionError("the client has paused its uploads")


def _episode(run_id: str, entry: Entry, number: int, row: dict[str, Any]) -> dict[str, Any]:
    """A row of samples in the form of verifiers' episodes, which is what Prime Traces stores."""
    id = digest("episode", [run_id, entry.table, entry.step, number, row["completion"]])[:32]
    task = {"type": "Task", "data": {"idx": number, "prompt": row["prompt"]}}
    reply = row.get("conversation") or row["completion"]
    trace = {
        "version": 1,
        "id": id,
        "task": task,
        "agent": {"config": {}},
        "nodes": [
            {"message": {"role": "user", "content": row["prompt"]}},
            {"parent": 0, "sampled": True, "message": {"role": "assistant", "content": reply}},
        ],
        "rewards": {"reward": None if row["reward"] is None else {"score": row["reward"]}},
        "info": {key: v for key, v in row.items() if key not in ("prompt", "completion", "conversation")},
        "is_completed": True,
        "ok": True,
        "timing": {"start": entry.time},
    }
    work = {"type": "eval" if entry.env else "train", "step": entry.step}
    return {
        "id": id,
        "env": {"id": row["env"]},
        "task": task,
        "run": {"work": work},
        "ok": True,
        "traces": [trace],
    }
