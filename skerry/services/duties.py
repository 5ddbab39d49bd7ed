"""What a service does for its driver."""

import asyncio
from pathlib import Path
from typing import Any

from skerry.episodes import Sample, ScoringClient
from skerry.hosts.blueprint import Blueprint
from skerry.hosts.host import Host
from skerry.hosts.payloads import read_request, read_sample
from skerry.inference.compute import Compute
from skerry.inference.engine import probe_sample
from skerry.records import StepRecord
from skerry.services.transfer import Mismatch, Receiver, Sender
from skerry.storage.location import Location


class HostDuties:
    def __init__(self, host: Host, blueprint: Blueprint, compute: Compute) -> None:
        self._host, self._blueprint, self._compute = host, blueprint, compute
        self._sender, self._receiver = Sender(), Receiver()
        self.facts: dict[str, Any] = {"dtype": host.dtype}

    async def call(self, method: str, arguments: dict[str, Any]) -> Any:
        return await getattr(self, f"_on_{method}")(**arguments)

    async def sample(self, frozen: int | None, job: dict[str, Any]) -> Any:
        client: ScoringClient = self._host.sampler
        if frozen is not None:
            client = await self._host.frozen(self._blueprint.hosted_frozen[frozen][1])
        if "request" in job:
            return await client.generate(read_request(job["request"]))
        return await client.score(tuple(job["prompt"]), job["completion"])

    async def _on_fingerprint(self, frozen: int | None) -> str:
        model = self._blueprint.model if frozen is None else self._blueprint.hosted_frozen[frozen][1]
        return await self._host.fingerprint(model)

    async def _on_version(self) -> int:
        return self._host.version

    async def _on_step(self, samples: list[Any], counts: dict[Any, int], lr: float) -> Any:
        async with self._host.training():
            return await self._compute.run(
                lambda: self._host.step(list(map(read_sample, samples)), counts, lr)
            )

    async def _on_values(self, samples: list[Any]) -> Any:
        async with self._host.training():
            return await self._compute.run(lambda: self._host.values(list(map(read_sample, samples))))

    async def _on_sync(self, record: dict[str, Any] | None, is_last: bool) -> Any:
        async with self._host.training():
            return await self._compute.run(self._host.sync, StepRecord(**record) if record else None, is_last)

    async def _on_interrupt(self) -> None:
        self._host.interrupt()

    async def _on_save(self, folder: str) -> Any:
        return await self._compute.run(self._host.save, Location(folder))

    async def _on_export(self, folder: str) -> None:
        await self._compute.run(self._host.export, Location(folder))

    async def _on_publish(self) -> dict[str, float]:
        return await self._host.publish()

    async def _on_send(self, target: str) -> int:
        version, probe = self._host.version, probe_sample(self._blueprint.model)
        folder = self._host.folder / f"{version:06d}"
        logprobs = await self._compute.run(self._host.learner.publish, folder, probe)
        return await asyncio.to_thread(self._sender.send, folder, version, logprobs, Location(target))

    async def _on_send_whole(self, target: str) -> int:
        """Not on the compute thread, which may be in the middle of a step."""
        return await asyncio.to_thread(self._sender.send_whole, Location(target))

    async def _on_receive(self, version: int, source: str) -> str | None:
        """Returns what is wrong with the shipment, if it does not give the trainer's weights."""

        async def write(folder: Path, probe: Sample) -> list[float]:
            return await asyncio.to_thread(self._receiver.rebuild, Location(source), folder)

        try:
            await self._host.sampler.publish(version, write)
        except Mismatch as error:
            return str(error)
        return None
