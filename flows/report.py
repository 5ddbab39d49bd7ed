"""A run's progress, report and links, as artifacts of its flow run."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Self

from skerry.flows.artifacts import Artifacts
from skerry.monitors import Tracker
from skerry.monitors.report import Report
from skerry.records import EvalRecord, StepRecord
from skerry.store.run_store import RunStore, ending

_REFRESH_SECONDS = 10


class PrefectMonitor:
    """Each artifact is rewritten in place, so Prefect's database does not grow with the run."""

    def __init__(self, store: RunStore, links_to: Sequence[Tracker]) -> None:
        resolved = store.config()
        assert resolved is not None
        self._report, self._others = Report(store, resolved.config), links_to
        self._artifacts = Artifacts()
        self._sender = self._artifacts.sender
        self._is_waiting, self._due_at = False, 0.0
        self._urls: dict[str, str] = {}  # as the artifacts have them

    def __enter__(self) -> Self:
        self._sender.start()
        self._refresh_if_due()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._sender.put(partial(self._refresh, ending(error)[0] if error else "finished"))
        self._sender.close()

    def log_step(self, record: StepRecord) -> None:
        self._report.add(record)
        self._refresh_if_due()

    def log_evals(self, records: Sequence[EvalRecord]) -> None:
        self._report.evals += records
        self._refresh_if_due()

    def _refresh_if_due(self) -> None:
        if not self._is_waiting and (time.monotonic() >= self._due_at or self._urls != self._urls_now()):
            self._is_waiting = True
            self._sender.put(partial(self._refresh, "running"))

    def _urls_now(self) -> dict[str, str]:
        return {other.name: other.url for other in self._others if other.url}

    def _refresh(self, state: str) -> None:
        report, artifacts, urls = self._report, self._artifacts, self._urls_now()
        page = report.page(state, {name: artifacts.reachable(url) for name, url in urls.items()})
        artifacts.write("progress", "progress", report.percent, report.headline(state).capitalize())
        artifacts.write("report", "markdown", page, "Curve, best and worst samples")
        for name in urls.keys() - self._urls.keys():
            artifacts.write_link(name, urls[name])
        self._urls, self._due_at, self._is_waiting = urls, time.monotonic() + _REFRESH_SECONDS, False
