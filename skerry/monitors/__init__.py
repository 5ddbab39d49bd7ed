"""Views of a run. Each is a standalone class that the flow calls directly."""

from collections.abc import Sequence
from typing import Any, Protocol, Self

from skerry.records import EvalRecord, StepRecord


class Monitor(Protocol):
    """No call to log waits for a server, or fails because of one."""

    def __enter__(self) -> Self: ...

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> None: ...

    def log_step(self, record: StepRecord) -> None: ...

    def log_evals(self, records: Sequence[EvalRecord]) -> None: ...


class Tracker(Monitor, Protocol):
    """A monitor whose server has a page for the run."""

    name: str
    location: str | None  # None if it is switched off

    @property
    def url(self) -> str | None:
        """Of that page, from when the server has answered."""
