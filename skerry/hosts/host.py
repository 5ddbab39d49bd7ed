"""The placement in which trainer and sampler are in this process. A service is one of these behind a door."""

import socket
import tempfile
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from skerry.algorithms.objective import Counts
from skerry.concurrency import gather
from skerry.config.inference import LocalInferenceConfig, VllmConfig
from skerry.episodes import Sample
from skerry.hashing import digest
from skerry.hosts.blueprint import Blueprint
from skerry.hosts.sizing import plan_serving
from skerry.hosts.training import Training
from skerry.inference.compute import Compute
from skerry.inference.engine import Engine
from skerry.inference.frozen_host import LocalFrozenHost
from skerry.inference.local import LocalEngine
from skerry.inference.replica import ReplicaEngine
from skerry.inference.vllm import VllmEngine
from skerry.model.policy import load_policy
from skerry.model.source import ModelSource
from skerry.records import StepRecord
from skerry.storage.checksums import Files
from skerry.storage.location import Location
from skerry.sync.session import Standing
from skerry.trainer.trainer import Update

if TYPE_CHECKING:
    from skerry.hosts.ranks import Ranks


class Host(LocalFrozenHost):
    sampler: Engine  # each of these two exists once `start` has returned, if the host has that role
    learner: Training

    def __init__(
        self,
        blueprint: Blueprint,
        compute: Compute,
        folder: Path | None = None,
        *,
        trains: bool = True,
        samples: bool = True,
        ranks: "Ranks | None" = None,
    ) -> None:
        """`folder` takes published weights and vLLM's log. By default it is a temporary one."""
        super().__init__(blueprint.config.trainer, compute)
        self._blueprint, self._trains, self._samples, self._ranks = blueprint, trains, samples, ranks
        self._scratch = None if folder else tempfile.TemporaryDirectory(prefix="skerry-")
        self.folder = Path(self._scratch.name) if self._scratch else Path(folder or "")

    @property
    def version(self) -> int:
        return self.learner.trainer.version

    @property
    def dtype(self) -> str:
        return self._blueprint.dtype_name

    async def start(self, checkpoint: Location | None) -> None:
        settings = self._blueprint.inference if self._samples else None
        if isinstance(settings, VllmConfig):
            self._blueprint.require_backend()
            await self._start_with_vllm(settings, checkpoint)
            return
        await self._load_trainer(checkpoint)
        if settings:
            self.sampler = await self._compute.run(self._local_engine, settings)

    def training(self) -> AbstractAsyncContextManager[None]:
        return self.sampler.training() if self._samples else nullcontext()

    def step(self, samples: Sequence[Sample], counts: Counts, lr: float) -> Update:
        return self.learner.step(samples, counts, lr)

    def values(self, samples: Sequence[Sample]) -> list[list[float]]:
        return self.learner.values(samples)

    def sync(self, record: StepRecord | None, is_last: bool) -> Standing:
        return self.learner.sync(record, is_last)

    def interrupt(self) -> None:
        self.learner.trainer.interrupted.set()

    async def publish(self) -> dict[str, float]:
        await self.sampler.publish(self.version, partial(self._compute.run, self.learner.publish))
        return {}

    def save(self, folder: Location) -> Files:
        return self.learner.save(folder)

    def export(self, folder: Location) -> None:
        self.learner.export(folder)

    async def fingerprint(self, source: ModelSource) -> str:
        return digest("sampler", [await super().fingerprint(source), self._blueprint.inference.model_dump()])

    async def aclose(self) -> None:
        if hasattr(self, "learner"):
            self.learner.close()
        if hasattr(self, "sampler"):
            await self.sampler.aclose()
        await super().aclose()
        if self._scratch:
            self._scratch.cleanup()

    async def _load_trainer(self, checkpoint: Location | None) -> None:
        if self._trains:
            self.learner = await self._compute.run(Training, self._blueprint, checkpoint, self._ranks)

    async def _start_with_vllm(self, settings: VllmConfig, checkpoint: Location | None) -> None:
        config, shared = self._blueprint.config, settings.publish_folder
        # The same on each start, which clears what a killed one has left.
        own = digest("publish", [socket.gethostname(), str(Location(config.store) / config.name)])[:16]
        folder = Path(shared, own) if shared else self.folder / "publish"
        serving = plan_serving(self._blueprint, settings, self._trains)
        await self._compute.run(self._blueprint.model.fetch)
        self.sampler = vllm = VllmEngine(settings, serving, folder, self.folder / "vllm.log")
        if serving.gpus:  # vLLM measures free memory as it starts, so nothing may allocate meanwhile
            await vllm.start()
        await gather([self._load_trainer(checkpoint), *([] if serving.gpus else [vllm.start()])])

    def _local_engine(self, settings: LocalInferenceConfig) -> LocalEngine:
        if self._trains and not self._ranks:
            return LocalEngine(self.learner.trainer.policy, settings, self._compute)
        model, config = self._blueprint.model, self._blueprint.config
        policy = load_policy(model, config.trainer, config.lora)
        return ReplicaEngine(policy, model, settings, self._compute, self.folder / "publish")
