"""What a run needs from the backend that samples its policy."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from skerry.episodes import Sample, ScoringClient


class WeightWriter(Protocol):
    async def __call__(self, folder: Path, probe: Sample) -> list[float]:
        """Write the trainer's weights, and return their logprobs for `probe`."""


class Engine(ScoringClient, Protocol):
    """Each completion carries the version that was published when it was sampled."""

    async def publish(self, version: int, write: WeightWriter) -> None:
        """Serve the trainer's present weights as `version`."""

    def training(self) -> AbstractAsyncContextManager[None]:
        """Keep out of the trainer's way. A publish follows."""

    async def aclose(self) -> None: ...
