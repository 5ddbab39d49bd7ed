"""Where the frozen models that have no endpoint are loaded."""

import asyncio
from importlib.metadata import version
from typing import Protocol

import torch

from skerry.concurrency import gather
from skerry.config.inference import LocalInferenceConfig
from skerry.config.schema import TrainerConfig
from skerry.episodes import ScoringClient
from skerry.hashing import digest
from skerry.inference.compute import Compute
from skerry.inference.local import LocalEngine
from skerry.model.policy import choose_device, load_policy
from skerry.model.source import ModelSource


class FrozenHost(Protocol):
    async def frozen(self, source: ModelSource) -> ScoringClient:
        """A client of that model. All who ask share it, and the host closes it."""

    async def fingerprint(self, source: ModelSource) -> str:
        """A hash of all that decides that model's output where it is hosted."""


class LocalFrozenHost:
    """Loads each model into this process on its first use."""

    def __init__(self, config: TrainerConfig, compute: Compute) -> None:
        self._config, self._compute = config, compute
        self._loading = asyncio.Lock()
        self._engines: dict[object, LocalEngine] = {}

    async def frozen(self, source: ModelSource) -> ScoringClient:
        async with self._loading:
            if source.key not in self._engines:
                policy = await self._compute.run(load_policy, source, self._config)
                self._engines[source.key] = LocalEngine(policy, LocalInferenceConfig(), self._compute)
            return self._engines[source.key]

    async def fingerprint(self, source: ModelSource) -> str:
        device, dtype = choose_device(self._config)
        machine = [device.type, str(dtype), torch.get_num_threads()]
        libraries = [version(name) for name in ("skerry", "torch", "transformers")]
        return digest("hosted model", [await asyncio.to_thread(source.content_sha256), machine, libraries])

    async def aclose(self) -> None:
        await gather(engine.aclose() for engine in self._engines.values())
        self._engines.clear()
