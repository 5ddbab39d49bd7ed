"""The placement in which trainer and sampler are services, and this process loads no weights."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from skerry.algorithms.objective import Counts
from skerry.concurrency import gather
from skerry.episodes import Sample, ScoringClient
from skerry.errors import UserError
from skerry.hosts.blueprint import Blueprint
from skerry.model.source import ModelSource
from skerry.records import StepRecord
from skerry.services.fleet import Fleet
from skerry.services.orders import write_orders
from skerry.services.replicas import Publisher, Replicas
from skerry.services.routing import Router
from skerry.services.service import Launcher
from skerry.storage.checksums import FileEntry, Files
from skerry.storage.location import Location
from skerry.sync.session import Standing
from skerry.trainer.trainer import Update


class Dispatched:
    sampler: Router
    version: int
    dtype: str

    def __init__(
        self, blueprint: Blueprint, launcher: Launcher, folder: Location, audience: str, trains: bool = True
    ) -> None:
        """`folder` is where the services meet their driver and weights pass. It is removed at the end."""
        self._blueprint, self._launcher, self._folder = blueprint, launcher, folder
        self._audience, self._trains = audience, trains
        self._fleet = Fleet(launcher, folder, blueprint.config.placement)
        self._threads = ThreadPoolExecutor(256, thread_name_prefix="skerry-call")  # they only wait
        self._publisher: Publisher | None = None
        self._routers: dict[int | None, Router] = {}

    async def start(self, checkpoint: Location | None) -> None:
        orders = await asyncio.to_thread(
            write_orders,
            self._blueprint,
            self._audience,
            checkpoint,
            self._trains,
            self._launcher.shares_disk,
        )
        await self._fleet.start(orders)
        services = self._fleet.services
        dtypes = {n: s.facts["dtype"] for n, s in services.items() if s.facts and not n.startswith("frozen")}
        if len(set(dtypes.values())) > 1:
            raise UserError(f"the services compute in different types ({dtypes}); set trainer.dtype")
        self.dtype = next(iter(dtypes.values()))
        replicas = self._hosting(None)[0]
        if self._trains:
            self.version = await self._named("trainer-0").ask_any("version")
            if "inference-0" in services:
                self._publisher = Publisher(self._named("trainer-0"), replicas, self._folder / "publish")
        self.sampler = self._routers[None] = Router((self._publisher or replicas).available)

    async def frozen(self, source: ModelSource) -> ScoringClient:
        index = self._index(source)
        if index not in self._routers:
            replicas, among_its_frozen = self._hosting(index)
            self._routers[index] = Router(replicas.available, among_its_frozen)
        return self._routers[index]

    async def fingerprint(self, source: ModelSource) -> str:
        replicas, among_its_frozen = self._hosting(
            None if source is self._blueprint.model else self._index(source)
        )
        return str(await replicas.ask_any("fingerprint", frozen=among_its_frozen))

    def training(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def step(self, samples: Sequence[Sample], counts: Counts, lr: float) -> Update:
        update = Update(**self._ask_trainer("step", samples=samples, counts=counts, lr=lr))
        self.version = update.version
        return update

    def values(self, samples: Sequence[Sample]) -> list[list[float]]:
        return list(self._ask_trainer("values", samples=samples))

    def sync(self, record: StepRecord | None, is_last: bool) -> Standing:
        standing = Standing(**self._ask_trainer("sync", record=record, is_last=is_last))
        self.version = standing.policy_version
        return standing

    def interrupt(self) -> None:
        self._threads.submit(self._ask_trainer, "interrupt")

    async def publish(self) -> dict[str, float]:
        if self._publisher:
            return await self._publisher.publish(self.version)
        return dict(await self._named("trainer-0").ask_any("publish"))

    def save(self, folder: Location) -> Files:
        return {
            name: FileEntry(**entry) for name, entry in self._ask_trainer("save", folder=str(folder)).items()
        }

    def export(self, folder: Location) -> None:
        self._ask_trainer("export", folder=str(folder))

    async def aclose(self) -> None:
        await gather(router.aclose() for router in self._routers.values())
        self._fleet.stop()
        self._threads.shutdown(wait=False)

    def _ask_trainer(self, method: str, **arguments: Any) -> Any:
        trainer = self._fleet.services["trainer-0"]
        contact = trainer.contact
        trainer.require_alive()
        assert contact is not None
        return trainer.call(contact, method, **arguments)

    def _hosting(self, frozen: int | None) -> tuple[Replicas, int | None]:
        """Who serves the policy or a frozen model, and its index there if it is not their own model."""
        own = "inference-" if frozen is None else f"frozen-{frozen}-"
        if any(name.startswith(own) for name in self._fleet.services):
            return self._named(own), None
        return self._named("trainer-0"), frozen

    def _named(self, prefix: str) -> Replicas:
        services = [service for name, service in self._fleet.services.items() if name.startswith(prefix)]
        return Replicas(services, self._threads, self._fleet.require_alive)

    def _index(self, source: ModelSource) -> int:
        return [hosted.key for _, hosted in self._blueprint.hosted_frozen].index(source.key)
