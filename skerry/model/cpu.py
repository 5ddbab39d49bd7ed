"""Faster routes to the same float32 arithmetic on a CPU."""

import ctypes
import platform
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

_FEW_ROWS = 128


def keep_freed_memory() -> None:
    """Stop glibc from returning each freed tensor to the kernel, only to fault its pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(top_pad, 2**26)
        mallopt(mmap_threshold, 2**25)


def tune_layers(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.forward = partial(_linear, layer)  # type: ignore[method-assign]
        elif isinstance(layer, nn.Embedding):
            layer.sparse = True  # or each micro-batch fills a gradient as large as the vocabulary


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    if torch.is_grad_enabled() and weight.grad is not None:
        return _LinearIntoGrad.apply(inputs, weight, bias)
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) > _FEW_ROWS:
        return linear(inputs, weight, bias)
    # With few rows BLAS is much faster when the weights are the left operand.
    outputs = torch.mm(weight, rows.T).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs.add_(bias)


class _LinearIntoGrad(torch.autograd.Function):
    """A linear layer that adds its weight gradient in place, with no temporary of the weight's size."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.weight_grad = weight.grad
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        ctx.weight_grad.addmm_(rows.T, inputs.reshape(-1, inputs.shape[-1]))
        return (rows @ weight).view(inputs.shape), None, rows.sum(0) if ctx.needs_input_grad[2] else None
