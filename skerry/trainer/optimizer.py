"""AdamW on float32 master weights, whatever precision the model computes in."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from math import sqrt
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from skerry.config.schema import OptimizerConfig
from skerry.trainer.layout import Layout


class Optimizer:
    """On one rank in float32 the masters are the model's own parameters; otherwise the model holds a copy."""

    def __init__(self, module: nn.Module, config: OptimizerConfig, layout: Layout, prefix: str = "") -> None:
        self.masters: dict[str, Tensor] = {}  # this rank's shards
        self._parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._copied: set[str] = set()
        self._clip, self._layout, self._prefix = config.clip, layout, prefix
        for name, parameter in self._parameters.items():
            master = layout.shard(parameter)
            if master is not parameter or parameter.dtype != torch.float32:
                master = master.detach().to(torch.float32, copy=True)
                parameter.register_post_accumulate_grad_hook(partial(self._move_grad, master))
                self._copied.add(name)
            master.grad = torch.zeros_like(master)
            self.masters[name] = master
        settings = config.model_dump(include={"lr", "betas", "eps", "weight_decay"})
        self._adamw = torch.optim.AdamW(self.masters.values(), **settings, fused=True)
        # Allocated now, so that an update cannot run out of memory half-way.
        for master in self.masters.values():
            self._adamw.state[master] = {
                "step": master.new_zeros(()),
                "exp_avg": torch.zeros_like(master),
                "exp_avg_sq": torch.zeros_like(master),
            }
        self._grads = [master.grad for master in self.masters.values() if master.grad is not None]

    def zero_grad(self) -> None:
        self._adamw.zero_grad(set_to_none=False)

    def grad_norm(self) -> float:
        flat = (grad.flatten() for grad in self._grads)
        return sqrt(
            self._layout.total([torch.stack([grad.dot(grad) for grad in flat]).double().sum().item()])[0]
        )

    def step(self, grad_norm: float, lr: float) -> None:
        self._adamw.param_groups[0]["lr"] = lr
        if grad_norm > self._clip:
            torch._foreach_mul_(self._grads, self._clip / grad_norm)
        self._adamw.step()
        self._round_into_model(self.masters)

    def read(self, names: Sequence[str]) -> Tensor:
        """A copy of these masters, whole and end to end. Only rank 0 gets values."""
        return torch.cat([self._layout.whole(self.masters[n], self._parameters[n]).flatten() for n in names])

    def write(self, names: Sequence[str], values: Tensor | None) -> None:
        """The reverse of `read`. The moments stay."""
        start = 0
        for name in names:
            parameter = self._parameters[name]
            whole = None if values is None else values[start : (start := start + parameter.numel())]
            self._layout.fill(
                self.masters[name], None if whole is None else whole.view(parameter.shape), parameter
            )
        self._round_into_model(names)

    def save(self, folder: Path | None) -> None:
        """The files hold whole tensors, whatever the number of ranks. Only rank 0 has a folder."""
        for name, shards in self._files().items():
            tensors = {key: self._layout.whole(shard, self._parameter(key)) for key, shard in shards.items()}
            if folder:
                save_file(tensors, folder / name)
            del tensors  # before the next file's are gathered

    def load(self, folder: Path | None) -> None:
        for name, shards in self._files().items():
            with safe_open(folder / name, "pt") if folder else nullcontext() as file:
                for key, shard in shards.items():
                    self._layout.fill(shard, file.get_tensor(key) if file else None, self._parameter(key))
        self._round_into_model(self.masters)

    def _files(self) -> dict[str, dict[str, Tensor]]:
        state = self._adamw.state
        return {
            f"{self._prefix}weights.safetensors": self.masters,
            f"{self._prefix}optimizer.safetensors": {
                f"{name}/{key}": value
                for name, master in self.masters.items()
                for key, value in state[master].items()
            },
        }

    def _parameter(self, key: str) -> Tensor:
        return self._parameters[key.partition("/")[0]]

    def _round_into_model(self, names: Iterable[str]) -> None:
        for name in self._copied.intersection(names):
            self._layout.shard(self._parameters[name]).detach().copy_(self.masters[name])

    def _move_grad(self, master: Tensor, parameter: Tensor) -> None:
        """Sum micro-batches in float32."""
        assert master.grad is not None and parameter.grad is not None
        master.grad += self._layout.shard(parameter.grad)
        parameter.grad = None
