"""A run's progress, report and links, as artifacts of its flow run."""

import threading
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
        self._ended = threading.Event()
        self._has_news = True
        self._urls: dict[str, str] = {}  # as the artifacts have them

    def __enter__(self) -> Self:
        self._sender.put(self._keep_current)
        self._sender.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._ended.set()
        self._sender.put(partial(self._refresh, ending(error)[0] if error else "finished"))
        self._sender.close()

    def log_step(self, record: StepRecord) -> None:
        self._report.add(record)
        self._has_news = True

    def log_evals(self, records: Sequence[EvalRecord]) -> None:
        self._report.evals += records
        self._has_news = True

    def _keep_current(self) -> None:
        """A link is shown once its server has answered, which may be hours before the first step ends."""
        due_at = 0.0  # also after a failure, when the sender starts this anew
        while not self._ended.is_set():
            if (
                not due_at
                or self._urls != self._urls_now()
                or (self._has_news and time.monotonic() >= due_at)
            ):
                self._has_news = False
                self._refresh("running")
                due_at = time.monotonic() + _REFRESH_SECONDS
            self._ended.wait(1)

    def _urls_now(self) -> dict[str, str]:
        return {other.name: other.url for other in self._others if other.url}

    def _refresh(self, state: str) -> None:
        report, artifacts, urls = self._report, self._artifacts, self._urls_now()
        page = report.page(state, {name: artifacts.reachable(url) for name, url in urls.items()})
        artifacts.write("progress", "progress", report.percent, report.headline(state).capitalize())
        artifacts.write("report", "markdown", page, "Curve, best and worst samples")
        for name in urls.keys() - self._urls.keys():
            artifacts.write_link(name, urls[name])
        self._urls = urls
