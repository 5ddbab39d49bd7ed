"""The layout of several ranks: FSDP2, with each rank on its own samples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import GradientCheckpointingLayer

from skerry.episodes import Sample
from skerry.errors import Interrupted, OutOfStep, UserError, is_out_of_memory
from skerry.model.logprobs import completion_logprobs
from skerry.model.policy import Policy
from skerry.model.tree import shared_length
from skerry.trainer.layout import Logprobs, OneRank

_FILLER = Sample((0,), [0], [], temperature=1.0)


class _Root(nn.Module):
    """Keeps embeddings and head whole over a micro-batch, in which ranks call the head unequally often."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, compute: Callable[[], tuple[Tensor, int]]) -> tuple[Tensor, int]:
        logprobs, forwarded = compute()
        return logprobs.clone(), forwarded  # FSDP's hook would be lost on a view


class Sharded:
    """The default process group must exist."""

    def __init__(self, device: torch.device) -> None:
        self.rank, self._size, self._device = dist.get_rank(), dist.get_world_size(), device
        self._mesh = init_device_mesh(device.type, (self._size,))
        self._roots: dict[Policy, Any] = {}

    def spread(self, policy: Policy) -> None:
        """Takes a policy that is staged on the CPU, and moves only this rank's shards to its device."""
        self._roots[policy] = root = _Root(policy.module)
        layers = [layer for layer in root.modules() if isinstance(layer, GradientCheckpointingLayer)]
        precision = MixedPrecisionPolicy(reduce_dtype=torch.float32)
        for module in [*reversed(layers), root]:
            unit = fully_shard(module, mesh=self._mesh, mp_policy=precision)
            # The loss is already divided by the whole step's count, so gradients add up.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        policy.device = self._device

    def micro_batches(self, policy: Policy, samples: Sequence[Sample], max_tokens: int) -> list[list[Sample]]:
        """Ranks get runs of neighbouring samples with like numbers of distinct tokens."""
        ordered = sorted(samples, key=lambda sample: sample.ids)
        ids = [sample.ids for sample in ordered]
        added = [len(b) - shared_length(a, b) for a, b in zip([(), *ids], ids, strict=False)]
        before, total = accumulate(added, initial=0), sum(added) + 1
        own = [
            s for s, tokens in zip(ordered, before, strict=False) if tokens * self._size // total == self.rank
        ]
        batches = OneRank().micro_batches(policy, own, max_tokens)
        counts = self.total([len(batches) * (rank == self.rank) for rank in range(self._size)])
        return batches + [[]] * (int(max(counts)) - len(batches))

    def logprobs(
        self, policy: Policy, batch: Sequence[Sample], of: Logprobs = completion_logprobs
    ) -> tuple[Tensor, int]:
        """A rank without samples still has to take part in each layer's exchange."""
        root = self._roots[policy]
        logprobs, forwarded = root(partial(of, policy, batch or [_FILLER]))
        if not torch.is_grad_enabled():  # no backward pass will do it, and the next update would be missed
            root.reshard()
        return (logprobs, forwarded) if batch else (logprobs[:0], 0)

    def total(self, values: Sequence[float]) -> list[float]:
        sums = torch.tensor(values, dtype=torch.float64, device=self._device)
        dist.all_reduce(sums)
        return sums.tolist()

    @contextmanager
    def in_step(self) -> Iterator[None]:
        try:
            yield
        except Interrupted:  # on which the ranks have agreed
            raise
        except Exception as error:
            advice = "lower trainer.micro_batch_tokens, or use trainer.activation_checkpointing"
            cause = UserError(f"rank {self.rank} ran out of memory; {advice}")
            raise OutOfStep from cause if is_out_of_memory(error) else error

    def shard(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]

    def whole(self, shard: Tensor, parameter: Tensor) -> Tensor:
        if isinstance(parameter, DTensor) and shard.ndim:
            cut = {"shape": parameter.shape, "stride": parameter.stride()}
            shard = DTensor.from_local(shard, self._mesh, parameter.placements, **cut).full_tensor()  # type: ignore[arg-type]
        return shard.detach().to("meta" if self.rank else "cpu")

    def fill(self, shard: Tensor, whole: Tensor | None, parameter: Tensor) -> None:
        assert isinstance(parameter, DTensor)
        shape = parameter.shape if shard.ndim else ()
        full = shard.new_empty(shape) if whole is None else whole.to(shard, copy=True)
        if shard.ndim:
            shard.copy_(distribute_tensor(full, self._mesh, parameter.placements).to_local())
        else:
            dist.broadcast(full, 0)
            shard.copy_(full)
