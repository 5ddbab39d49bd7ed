"""All that a run asks of its trainer and sampler, wherever they are."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from skerry.algorithms.objective import Counts
from skerry.episodes import Sample, ScoringClient
from skerry.inference.frozen_host import FrozenHost
from skerry.records import StepRecord
from skerry.storage.checksums import Files
from skerry.storage.location import Location
from skerry.sync.session import Standing
from skerry.trainer.trainer import Update


class Placement(FrozenHost, Protocol):
    """The methods that are not async block, and are for the compute thread."""

    @property
    def sampler(self) -> ScoringClient: ...

    @property
    def version(self) -> int:
        """Of the trainer's weights."""

    @property
    def dtype(self) -> str: ...

    async def start(self, checkpoint: Location | None) -> None: ...

    def training(self) -> AbstractAsyncContextManager[None]:
        """Keep the sampler out of the trainer's way. A publish follows."""

    def step(self, samples: Sequence[Sample], counts: Counts, lr: float) -> Update: ...

    def values(self, samples: Sequence[Sample]) -> list[list[float]]:
        """The critic's."""

    def sync(self, record: StepRecord | None, is_last: bool) -> Standing:
        """On an island: push and receive what is due after that step. It never waits."""

    def interrupt(self) -> None:
        """Abandon a step that is under way, unless its update has begun. For any thread."""

    async def publish(self) -> dict[str, float]:
        """Have the sampler serve the trainer's weights. Returns metrics."""

    def save(self, folder: Location) -> Files: ...

    def export(self, folder: Location) -> None: ...

    async def aclose(self) -> None: ...
