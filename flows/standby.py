"""Starting a driver again after it has died, even if its worker died with it.

A live driver keeps one more flow run scheduled, and keeps putting it off.
"""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import ObjectNotFound
from prefect.states import Scheduled

from skerry.config.schema import Config
from skerry.errors import UserError
from skerry.flows.orchestration import ISLAND_TAG, STANDBY_TAG, TRIAL_TAG, as_outage
from skerry.jobs.restarts import Progress, Restarts
from skerry.storage.location import Location

logger = logging.getLogger(__name__)

NAME_LABEL, REPLACES_LABEL, RESTARTS_LABEL = "skerry.name", "skerry.replaces", "skerry.restarts"
_PREFETCH_SECONDS = 15  # a worker takes a flow run 10 s before its time
_CANCEL_SECONDS = 35  # by when a worker would have ended this process


def restarts_before(flow_run: FlowRun) -> int:
    return int(flow_run.labels.get(RESTARTS_LABEL, 0))


def is_cancelled(client: SyncPrefectClient, flow_run_id: UUID) -> bool:
    try:
        state = client.read_flow_run(flow_run_id).state
    except ObjectNotFound:
        return True
    return state is not None and (state.is_cancelling() or state.is_cancelled())


@contextmanager
def standby_kept(
    flow_run: FlowRun, client: SyncPrefectClient, config: Config, progress: Progress
) -> Iterator[None]:
    """The standby goes when the block ends, unless a signal or an outage ended it."""
    keeper = _Keeper(flow_run, client, config, progress)
    keeper.start()
    is_wanted = False
    try:
        yield
    except BaseException as error:
        is_wanted = isinstance(error, ConnectionError) or not isinstance(error, Exception)
        raise
    finally:
        keeper.ended.set()
        keeper.join()
        with suppress(OSError, UserError), as_outage():  # it will find that it is not needed
            if not is_wanted or is_cancelled(client, flow_run.id):
                keeper.dismiss()


class _Keeper(threading.Thread):
    def __init__(
        self, flow_run: FlowRun, client: SyncPrefectClient, config: Config, progress: Progress
    ) -> None:
        super().__init__(name="skerry-standby", daemon=True)
        self.ended = threading.Event()
        self._flow_run, self._client, self._config = flow_run, client, config
        self._standby: FlowRun | None = None
        self._restarts = Restarts(config.placement.max_restarts, progress, restarts_before(flow_run))
        self._used = restarts_before(flow_run)
        self._cancelled_at: float | None = None

    def run(self) -> None:
        threading.Thread(target=self._watch_progress, name="skerry-progress", daemon=True).start()
        while True:
            try:
                with as_outage():
                    self._tend()
            except (OSError, UserError) as error:
                logger.warning("The standby that would restart this driver could not be kept (%s).", error)
            if self.ended.wait(self._config.placement.lost_seconds / 3):
                return

    def dismiss(self) -> None:
        if standby := self._waiting_standby():
            self._client.delete_flow_run(standby.id)
        self._standby = None

    def _watch_progress(self) -> None:
        """In a thread of its own, as the store may be down while the standby has to be put off."""
        while self._used and not self.ended.wait(self._config.placement.lost_seconds / 3):
            with suppress(UserError):
                self._used = self._restarts.used()

    def _tend(self) -> None:
        now = time.monotonic()
        if is_cancelled(self._client, self._flow_run.id):
            self.dismiss()
            self._cancelled_at = self._cancelled_at or now
            if now > self._cancelled_at + _CANCEL_SECONDS:
                os.kill(os.getpid(), signal.SIGTERM)
                self.ended.set()
        elif not {TRIAL_TAG, ISLAND_TAG} & set(self._flow_run.tags):  # which their parents restart
            self._put_off(self._used + 1)

    def _put_off(self, restarts: int) -> None:
        own, delay = self._flow_run, self._config.placement.lost_seconds + _PREFETCH_SECONDS
        state: State = Scheduled(name="Standby", scheduled_time=datetime.now(UTC) + timedelta(seconds=delay))
        if (standby := self._waiting_standby()) and restarts_before(standby) == restarts:
            self._client.set_flow_run_state(standby.id, state, force=True)
            return
        self.dismiss()
        assert own.deployment_id is not None
        islands = self._config.islands
        name = Location(islands.shared).name if islands and islands.shared else self._config.name
        self._standby = self._client.create_flow_run_from_deployment(
            own.deployment_id,
            name=f"{self._config.name}/restart-{restarts}",
            parameters=own.parameters,
            job_variables=own.job_variables,
            work_queue_name=own.work_queue_name,
            state=state,
            tags={*own.tags, STANDBY_TAG},
            labels={NAME_LABEL: name, REPLACES_LABEL: str(own.id), RESTARTS_LABEL: restarts},
        )

    def _waiting_standby(self) -> FlowRun | None:
        with suppress(ObjectNotFound):
            if self._standby and (found := self._client.read_flow_run(self._standby.id)).state:
                return found if found.state.is_scheduled() else None
        return None
