"""AdamW on float32 master weights, whatever precision the model computes in."""

from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from skerry.config.schema import OptimizerConfig


class Optimizer:
    """In float32 the masters are the model's own parameters; otherwise the model holds a rounded copy."""

    def __init__(self, module: nn.Module, config: OptimizerConfig) -> None:
        self.masters: dict[str, Tensor] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._clip = config.clip
        for name, parameter in module.named_parameters():
            if not parameter.requires_grad:
                continue
            master: Tensor = parameter
            if parameter.dtype != torch.float32:
                master = parameter.detach().float()
                parameter.register_post_accumulate_grad_hook(partial(_move_grad, master))
                self._copies.append((parameter, master))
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
        return torch.stack([grad.dot(grad) for grad in flat]).double().sum().sqrt().item()

    def step(self, grad_norm: float, lr: float) -> None:
        self._adamw.param_groups[0]["lr"] = lr
        if grad_norm > self._clip:
            torch._foreach_mul_(self._grads, self._clip / grad_norm)
        self._adamw.step()
        self._round_into_model()

    def save(self, folder: Path) -> None:
        for name, tensors in self._files().items():
            save_file(tensors, folder / name)

    def load(self, folder: Path) -> None:
        for name, tensors in self._files().items():
            with safe_open(folder / name, "pt") as file:
                for key, tensor in tensors.items():
                    tensor.copy_(file.get_tensor(key))
        self._round_into_model()

    def _files(self) -> dict[str, dict[str, Tensor]]:
        state = self._adamw.state
        return {
            "weights.safetensors": {name: master.detach() for name, master in self.masters.items()},
            "optimizer.safetensors": {
                f"{name}/{key}": value
                for name, master in self.masters.items()
                for key, value in state[master].items()
            },
        }

    def _round_into_model(self) -> None:
        for parameter, master in self._copies:
            parameter.detach().copy_(master)


def _move_grad(master: Tensor, parameter: Tensor) -> None:
    """Sum micro-batches in float32."""
    assert master.grad is not None and parameter.grad is not None
    master.grad += parameter.grad
    parameter.grad = None
