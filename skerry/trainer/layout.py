"""How a trainer's tensors and samples are spread over its ranks."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from torch import Tensor

from skerry.episodes import Sample
from skerry.model.logprobs import completion_logprobs, micro_batches
from skerry.model.policy import Policy

Logprobs = Callable[[Policy, Sequence[Sample]], tuple[Tensor, int]]


class Layout(Protocol):
    """Every rank must make the same calls in the same order."""

    rank: int

    def spread(self, policy: Policy) -> None: ...

    def micro_batches(self, policy: Policy, samples: Sequence[Sample], max_tokens: int) -> list[list[Sample]]:
        """This rank's share. All ranks get equally many, so the last may be empty."""

    def logprobs(
        self, policy: Policy, batch: Sequence[Sample], of: Logprobs = completion_logprobs
    ) -> tuple[Tensor, int]: ...

    def total(self, values: Sequence[float]) -> list[float]:
        """Each value summed over the ranks."""

    def in_step(self) -> AbstractContextManager[None]:
        """Around work in which one rank can fail while the others wait for it."""

    def shard(self, tensor: Tensor) -> Tensor:
        """This rank's part of a parameter or of its gradient."""

    def whole(self, shard: Tensor, parameter: Tensor) -> Tensor:
        """Join shards that are cut like `parameter`. Only rank 0 gets values."""

    def fill(self, shard: Tensor, whole: Tensor | None, parameter: Tensor) -> None:
        """Cut rank 0's `whole` into shards."""


class OneRank:
    rank = 0

    def spread(self, policy: Policy) -> None:
        """It stays as it was loaded."""

    def micro_batches(self, policy: Policy, samples: Sequence[Sample], max_tokens: int) -> list[list[Sample]]:
        return [[samples[index] for index in batch] for batch in micro_batches(policy, samples, max_tokens)]

    def logprobs(
        self, policy: Policy, batch: Sequence[Sample], of: Logprobs = completion_logprobs
    ) -> tuple[Tensor, int]:
        return of(policy, batch)

    def total(self, values: Sequence[float]) -> list[float]:
        return list(values)

    def in_step(self) -> AbstractContextManager[None]:
        return nullcontext()

    def shard(self, tensor: Tensor) -> Tensor:
        return tensor

    def whole(self, shard: Tensor, parameter: Tensor) -> Tensor:
        return shard.detach()

    def fill(self, shard: Tensor, whole: Tensor | None, parameter: Tensor) -> None:
        assert whole is not None
        shard.detach().copy_(whole)
