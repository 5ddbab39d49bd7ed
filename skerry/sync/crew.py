"""The islands that the syncer starts, and keeping them running."""

import logging
from collections.abc import Callable, Collection
from functools import partial

from skerry.config.members import keeps_apart, member_config
from skerry.config.schema import Config
from skerry.jobs.job import Job, JobState
from skerry.jobs.restarts import Restarts
from skerry.jobs.supervisor import Supervisor
from skerry.jobs.takeover import taking_over
from skerry.storage.location import in_threads
from skerry.storage.s3 import OUTAGE_SECONDS
from skerry.store.islands_store import IslandsStore
from skerry.store.rounds import SyncerRecord
from skerry.terminal import command_line

logger = logging.getLogger(__name__)

# It takes the island's name, and a key that is the same whenever this job is asked for.
StartIsland = Callable[[str, str], Job]

_START_SECONDS = 1800  # in which an island finds its model, before it takes its lock


class Crew:
    def __init__(self, store: IslandsStore, config: Config, record: SyncerRecord, start: StartIsland) -> None:
        self._store, self._config, self._record, self._start = store, config, record, start
        self._id = store.require_info().id
        # An island shows life through the store, which its site may be cut off from for a while.
        silence = config.placement.lost_seconds + OUTAGE_SECONDS
        self._placement = config.placement.model_copy(update={"lost_seconds": silence})
        self.running: dict[str, Supervisor] = {}
        self.ended: dict[str, JobState] = {}

    def launch(self, names: Collection[str]) -> None:
        for name in names:
            start = taking_over(partial(self._ask, name), self._record.launches.get(name))
            restarts = Restarts(self._config.placement.max_restarts, partial(self._checkpoint_step, name))
            self.running[name] = Supervisor(
                f"The island {name}", start, self._placement, restarts, _START_SECONDS
            )

    def poll(self, live: Collection[str]) -> None:
        for name, supervisor in list(self.running.items()):
            if (state := supervisor.poll(name in live)).has_ended:
                self.ended[name] = state
                del self.running[name]
                if state.phase != "finished":
                    logger.warning("The island %s has ended (%s).", name, state.detail or state.phase)

    def stop(self) -> None:
        in_threads(Supervisor.stop, self.running.values())

    def why_ended(self, name: str) -> str:
        """For the shared store. An island's error may quote its tasks."""
        state = self.ended[name]
        if keeps_apart(self._config, name):
            status = command_line("skerry", "status", f"{member_config(self._config, name).store}/{name}")
            return f"island {name!r} has {state.phase}; see the warning above, or `{status}`"
        return f"island {name!r} has {state.phase}: {state.detail or 'its flow run was cancelled'}"

    def _ask(self, name: str, number: int) -> Job:
        self._record.launches[name] = number
        self._store.write_syncer(self._record)
        return self._start(name, f"{self._id}/{name}/{number}")

    def _checkpoint_step(self, name: str) -> int:
        member = self._store.member(name)
        return member.checkpoint_step if member else 0
