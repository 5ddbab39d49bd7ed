"""What a supervisor needs of a process or a flow run."""

from dataclasses import dataclass
from typing import Literal, Protocol

Phase = Literal["waiting", "unattended", "running", "finished", "failed", "crashed", "cancelled"]


@dataclass(frozen=True)
class JobState:
    """`unattended` is waiting on a pool without a worker. What has `failed` would fail again."""

    phase: Phase
    detail: str = ""

    @property
    def has_ended(self) -> bool:
        return self.phase not in ("waiting", "unattended", "running")


class Job(Protocol):
    def state(self) -> JobState:
        """Raises OSError if it cannot be found out just now."""

    def stop(self, patience_seconds: float = 0) -> None:
        """Give it that long to end by itself, then end it."""
