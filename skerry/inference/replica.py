"""The local engine with weights of its own, for where it cannot share the trainer's."""

import shutil
from pathlib import Path

from skerry.config.inference import LocalInferenceConfig
from skerry.inference.compute import Compute
from skerry.inference.engine import WeightWriter, probe_sample
from skerry.inference.local import LocalEngine
from skerry.model.policy import Policy
from skerry.model.source import ModelSource


class ReplicaEngine(LocalEngine):
    def __init__(
        self, policy: Policy, model: ModelSource, config: LocalInferenceConfig, compute: Compute, folder: Path
    ) -> None:
        super().__init__(policy, config, compute)
        self._probe, self._folder = probe_sample(model), folder
        self._loaded: Path | None = None

    async def publish(self, version: int, write: WeightWriter) -> None:
        previous, folder = self._loaded, self._folder / f"{version:06d}"
        if folder == previous:
            return
        await write(folder, self._probe)
        async with self.training():
            await self._compute.run(self._policy.load, folder)
            await super().publish(version, write)
        self._loaded = folder
        if previous:
            shutil.rmtree(previous)
