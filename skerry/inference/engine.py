"""What a run needs from the backend that samples its policy."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from skerry.episodes import Sample, ScoringClient
from skerry.model.source import ModelSource

_PROBE_TEXT = "A skerry is a small rocky island. If 3 boats each carry 14 people, then 42 people land on it."


def probe_sample(model: ModelSource) -> Sample:
    """A text on whose logprobs a sampler's weights are compared with the trainer's."""
    ids = model.tokenizer.encode(_PROBE_TEXT)[: min(model.context_length or 128, 128) - 1]
    return Sample(tuple(ids[:1]), ids[1:], [], temperature=1.0)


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
