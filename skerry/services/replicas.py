"""A sampler's replicas, and keeping their weights current."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

from skerry.concurrency import gather
from skerry.errors import UserError
from skerry.services.routing import Replica
from skerry.services.service import Replaced, Service
from skerry.storage.location import Location

logger = logging.getLogger(__name__)


class Replicas:
    def __init__(
        self, services: Sequence[Service], threads: Executor, require_alive: Callable[[], None]
    ) -> None:
        self._services, self._threads, self._require_alive = services, threads, require_alive

    async def available(self) -> list[Replica]:
        """Waits for one at least."""
        while not (ready := self.ready()):
            await asyncio.sleep(0.1)
        return ready

    def ready(self) -> list[Replica]:
        self._require_alive()
        contacts = [(service, service.contact) for service in self._services if service.answers]
        return [(service, contact) for service, contact in contacts if contact]

    async def call(self, replica: Replica, method: str, **arguments: Any) -> Any:
        call = partial(replica[0].call, replica[1], method, **arguments)
        return await asyncio.get_running_loop().run_in_executor(self._threads, call)

    async def ask_any(self, method: str, **arguments: Any) -> Any:
        while True:
            try:
                return await self.call((await self.available())[0], method, **arguments)
            except Replaced:
                continue


class Publisher:
    """Only replicas that have the published version get requests. One that starts late gets a whole copy."""

    def __init__(self, trainer: Replicas, replicas: Replicas, folder: Location) -> None:
        self._trainer, self._replicas, self._folder = trainer, replicas, folder
        self._version: int | None = None
        self._loaded: dict[Replica, int] = {}
        self._whole: asyncio.Future[int] | None = None
        self._updating = asyncio.Lock()

    async def publish(self, version: int) -> dict[str, float]:
        if version == self._version:
            return {}
        async with self._updating:
            previous, self._whole = self._version, None
            size = await self._trainer.ask_any("send", target=str(self._shipment(version) / "changes"))
            await gather(self._update(replica, version, previous) for replica in self._replicas.ready())
            self._version = version
            self._loaded = {replica: has for replica, has in self._loaded.items() if has == version}
            if previous is not None:
                await asyncio.to_thread(self._shipment(previous).remove)
        return {"publish_bytes": size}

    async def available(self) -> list[Replica]:
        while True:
            ready = await self._replicas.available()
            if current := [replica for replica in ready if self._is_current(replica)]:
                return current
            async with self._updating:
                assert self._version is not None
                await gather(self._update(r, self._version, -1) for r in ready if not self._is_current(r))

    def _is_current(self, replica: Replica) -> bool:
        return self._version is not None and self._loaded.get(replica, -1) >= self._version

    async def _update(self, replica: Replica, version: int, base: int | None) -> None:
        receive = partial(self._replicas.call, replica, "receive", version=version)
        try:
            problem: str | None = "it started late"
            if self._loaded.get(replica) == base:
                problem = await receive(source=str(self._shipment(version) / "changes"))
                if problem:
                    logger.warning("%s gets a whole copy, as %s.", replica[0].name, problem)
            if problem:
                whole = str(self._shipment(version) / "whole")
                if self._whole is None or (
                    self._whole.done() and (self._whole.cancelled() or self._whole.exception())
                ):
                    self._whole = asyncio.ensure_future(self._trainer.ask_any("send_whole", target=whole))
                await self._whole
                if problem := await receive(source=whole):
                    raise UserError(f"on {replica[0].name}, {problem}")
            self._loaded[replica] = version
        except Replaced:
            pass  # its successor catches up when it is ready

    def _shipment(self, version: int) -> Location:
        return self._folder / f"{version:06d}"
