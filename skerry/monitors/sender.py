"""Sending to a monitor's server from a thread, so that one that is slow or down holds nothing up."""

import logging
import queue
import threading
import time
from collections.abc import Callable

from skerry.errors import describe
from skerry.terminal import without_credentials

logger = logging.getLogger(__name__)

Job = Callable[[], object]

# How long the end of a command waits for a server: without progress, and in all.
_PATIENCE_SECONDS, _CLOSE_SECONDS = 15, 60


class Dropped(Exception):
    """A job raises this, from its cause, where trying again would only hold up the jobs behind it."""


class Sender:
    """Jobs run in order, each until it succeeds. One that is switched off takes them and does nothing."""

    def __init__(self, name: str, address: str | None, is_on: bool = True) -> None:
        """`address` may hold a password, which is taken out of whatever is shown."""
        self.name, self._address, self.is_on = name, address, is_on
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._closing, self._has_given_up, self._has_dropped = threading.Event(), False, False
        self._is_done = False
        self._progress_at = time.monotonic()
        self._thread = threading.Thread(target=self._work, name=f"skerry-{name}", daemon=True)

    def start(self) -> None:
        if self.is_on:
            self._thread.start()

    def put(self, job: Job) -> None:
        if self.is_on:
            self._jobs.put(job)

    def close(self) -> None:
        if not self.is_on:
            return
        self._jobs.put(None)
        self._closing.set()
        self._progress_at = began = time.monotonic()
        try:
            while self._thread.is_alive() and time.monotonic() < min(
                self._progress_at + _PATIENCE_SECONDS, began + _CLOSE_SECONDS
            ):
                self._thread.join(0.05)
        finally:
            self._has_given_up = True
        if not self._is_done:
            logger.warning("%s lacks some of this run. The same command again sends it.", self.name)

    def _work(self) -> None:
        while job := self._jobs.get():
            if self._has_given_up or not self._deliver(job):
                return
            self._progress_at = time.monotonic()
        self._is_done = True

    def _deliver(self, job: Job) -> bool:
        """False if it has failed once more after the run's end."""
        pause = 1
        while not self._has_given_up:
            was_closing = self._closing.is_set()
            try:
                job()
                return True
            except Dropped as error:
                if not self._has_dropped:
                    self._warn("did not take some of this run", error.__cause__ or error)
                self._has_dropped = True
                return True
            except Exception as error:
                if pause == 1:
                    self._warn("failed", error)
                if was_closing:
                    break
                self._closing.wait(pause := min(2 * pause, 60))
        return False

    def _warn(self, what: str, error: BaseException) -> None:
        problem, where = describe(error), ""
        if self._address:
            shown = without_credentials(self._address)
            problem, where = problem.replace(self._address, shown), f" at {shown}"
        if not self._has_given_up:
            logger.warning("%s%s %s (%s). Training goes on.", self.name, where, what, problem)
