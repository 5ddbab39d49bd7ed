"""Starting, watching, replacing and stopping one job."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from skerry.config.placement import PlacementConfig
from skerry.jobs.job import Job, JobState
from skerry.jobs.restarts import Restarts

logger = logging.getLogger(__name__)


class Supervisor:
    _job: Job | None  # None until it has been submitted
    _state: JobState
    _launched_at: float
    _heard_by: float | None  # when its next sign of life is due

    def __init__(
        self,
        name: str,
        start: Callable[[int], Job],
        settings: PlacementConfig,
        restarts: Restarts,
        start_seconds: float,
        is_service: bool = False,
    ) -> None:
        """`start` takes the launch's number. A job may run for `start_seconds` before it shows life.

        A service is not meant to end, so it is replaced also when it finishes or is cancelled.
        """
        self.name, self.launch = name, -1
        self._start, self._settings = start, settings
        self._restarts, self._start_seconds = restarts, start_seconds
        self._replaced = ("crashed", "finished", "cancelled") if is_service else ("crashed",)
        self._relaunch()

    def poll(self, shows_life: bool) -> JobState:
        """Look once, and replace a job that has crashed or fallen silent. Once it has ended, stop polling."""
        now = time.monotonic()
        try:
            self._job = self._job or self._start(self.launch)
            found = JobState("running") if shows_life else self._job.state()
        except OSError:
            found = self._state  # the limits still hold
        if shows_life:
            self._heard_by, found = now + self._settings.lost_seconds, JobState("running")
        if found.phase != self._state.phase:
            self._changed_at = now
            if found.phase == "unattended":
                logger.warning("%s waits, as %s.", self.name, found.detail)
        self._state = found
        state = self._within_limits(found, now)
        if not state.has_ended:
            return state
        self.stop()
        if state.phase not in self._replaced or not self._restarts.take():
            return state
        logger.warning("%s was lost (%s). Another is being started.", self.name, state.detail or state.phase)
        self._relaunch()
        return self._state

    def allow_start(self) -> None:
        """The job is starting over by itself, and is silent meanwhile."""
        self._heard_by = None

    def stop(self, patience_seconds: float = 0) -> None:
        with suppress(OSError):  # it ends by itself once nobody calls it
            if self._job:
                self._job.stop(patience_seconds)

    def _relaunch(self) -> None:
        self.launch += 1
        self._job = None
        self._state = JobState("waiting", "it could not be submitted")
        self._launched_at = self._changed_at = time.monotonic()
        self._heard_by = None

    def _within_limits(self, state: JobState, now: float) -> JobState:
        settings = self._settings
        if state.phase == "unattended" and now > self._changed_at + settings.no_worker_seconds:
            return JobState("failed", f"{state.detail} (waited for placement.no_worker_seconds)")
        if state.phase in ("waiting", "unattended") and now > self._launched_at + 60 * settings.wait_minutes:
            return JobState("failed", f"{state.detail} (waited for placement.wait_minutes)")
        if state.phase == "running":
            self._heard_by = self._heard_by or now + self._start_seconds + settings.lost_seconds
            if now > self._heard_by:
                return JobState("crashed", f"it has been silent for {settings.lost_seconds:g} s")
        return state
