"""Getting all of a run's services, or none."""

import asyncio
import logging
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

from skerry.config.placement import PlacementConfig, RoleConfig
from skerry.errors import UserError
from skerry.jobs.job import Job
from skerry.jobs.process import ProcessJob
from skerry.processes import python_command
from skerry.services.assignment import Role
from skerry.services.service import Launcher, Order, Service
from skerry.storage.location import Location

logger = logging.getLogger(__name__)

HOLD_SECONDS = 120.0


class ProcessLauncher:
    """Services as children of this process."""

    shares_disk = True

    def start(self, name: str, role: Role, settings: RoleConfig, assignment: Location) -> Job:
        def relay(line: str) -> None:
            logger.warning("%s: %s", name, line.removeprefix("warning: "))

        return ProcessJob(python_command("skerry.services.main", assignment), relay)


class Fleet:
    def __init__(self, launcher: Launcher, folder: Location, settings: PlacementConfig) -> None:
        self.services: dict[str, Service] = {}
        self._launcher, self._folder, self._settings = launcher, folder, settings

    async def start(self, orders: Sequence[Order]) -> None:
        """Two runs that each held half of the GPUs would wait for ever, so one that holds some lets go."""
        deadline = time.monotonic() + 60 * self._settings.wait_minutes
        for number in count():
            folder = self._folder / str(number)
            self.services = {o.name: Service(o, self._launcher, folder, self._settings) for o in orders}
            nodes = [self.services[o.name] for o in orders if o.assignment.role != "inference"]
            for node in nodes:
                node.partners = nodes
            hold = HOLD_SECONDS * 2**number * random.uniform(1, 1.5)
            if not (waiting := await self._wait(hold, deadline)):
                return
            logger.warning(
                "%s had no GPU in time, so the others give theirs back for now.", ", ".join(waiting)
            )
            await asyncio.to_thread(self.stop)
            await asyncio.sleep(HOLD_SECONDS * random.uniform(0.1, 0.5))

    def require_alive(self) -> None:
        for service in self.services.values():
            service.require_alive()

    def stop(self) -> None:
        services, self.services = self.services, {}
        with ThreadPoolExecutor(max(1, len(services))) as threads:
            list(threads.map(Service.stop, services.values()))
        with suppress(OSError):  # the next attempt clears it
            self._folder.remove()

    async def _wait(self, hold_seconds: float, deadline: float) -> list[str]:
        """Until all are ready, or some have held their GPUs that long. Returns those that got none."""
        holding_since = None
        while not all(service.contact for service in self.services.values()):
            self.require_alive()
            now = time.monotonic()
            waiting = [name for name, service in self.services.items() if service.state.phase != "running"]
            if now > deadline + (0 if waiting else 60 * self._settings.wait_minutes):
                late = [s for s in self.services.values() if not s.contact]
                causes = "; ".join(f"{s.name}: {s.state.detail or 'still loading'}" for s in late)
                raise UserError(f"services did not start within placement.wait_minutes ({causes})")
            holding_since = (holding_since or now) if 0 < len(waiting) < len(self.services) else None
            if holding_since and now > holding_since + hold_seconds:
                return waiting
            await asyncio.sleep(0.1)
        return []
