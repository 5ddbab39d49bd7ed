"""Bounding restarts."""

from collections.abc import Callable
from contextlib import suppress

Progress = Callable[[], object]  # its result changes whenever the work has come further for good


class Restarts:
    """Counts those since the last progress, so a long run outlives many losses and a crash loop ends."""

    def __init__(self, limit: int, progress: Progress, used: int = 0) -> None:
        self._limit, self._progress, self._used = limit, progress, used
        self._mark = progress()

    def used(self) -> int:
        with suppress(OSError):
            if self._used and (mark := self._progress()) != self._mark:
                self._used, self._mark = 0, mark
        return self._used

    def take(self) -> bool:
        if self.used() >= self._limit:
            return False
        with suppress(OSError):
            self._mark = self._progress()
        self._used += 1
        return True
