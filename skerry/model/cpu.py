"""Faster routes to the same float32 arithmetic on a CPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

_FEW_ROWS = 128
MOST_PACKED_BYTES = 2e9  # a larger model gains too little for a second copy of its weights

Packed = dict[nn.Module, Tensor]
_packed: ContextVar[Packed | None] = ContextVar("packed", default=None)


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
        elif type(layer).__name__.endswith("RMSNorm") and hasattr(layer, "variance_epsilon"):  # not Gemma's
            layer.forward = partial(_rms_norm, layer)
        elif isinstance(layer, nn.Embedding):
            layer.sparse = True  # or each micro-batch fills a gradient as large as the vocabulary


def pack(module: nn.Module, rows: int) -> Packed:
    """Copies of the tuned layers' weights in oneDNN's own layout, in which about that many rows go faster."""
    layers = [layer for layer in module.modules() if getattr(layer.forward, "func", None) is _linear]
    weights = {layer: layer.get_parameter("weight") for layer in layers}
    if (
        sum(w.nbytes for w in weights.values()) > MOST_PACKED_BYTES
        or not torch.backends.mkldnn.is_available()
    ):
        return {}
    return {layer: torch.ops.mkldnn._reorder_linear_weight(weight, rows) for layer, weight in weights.items()}


@contextmanager
def using(packed: Packed) -> Iterator[None]:
    """Around forward passes that need no gradient, while the weights are as they were packed."""
    token = _packed.set(packed)
    try:
        yield
    finally:
        _packed.reset(token)


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    weight, bias = layer.weight, layer.bias
    if packed := _packed.get():
        return torch.ops.mkldnn._linear_pointwise(inputs, packed[layer], bias, "none", [], "")
    if torch.is_grad_enabled() and weight.grad is not None:
        return _LinearIntoGrad.apply(inputs, weight, bias)
    rows = inputs.reshape(-1, inputs.shape[-1])
    count = len(rows)
    if count > _FEW_ROWS or torch.is_grad_enabled():
        return linear(inputs, weight, bias)
    # With few rows BLAS is much faster when the weights are the left operand, and when the rows fill its
    # vectors: 13 take twice as long as 16.
    if count > 2 and (missing := -count % (8 if count > 4 else 4)):
        rows = pad(rows, (0, 0, 0, missing))
    outputs = torch.mm(weight, rows.T).T[:count].contiguous().view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs.add_(bias)


def _rms_norm(layer: Any, inputs: Tensor) -> Tensor:
    arguments = inputs, layer.weight, layer.variance_epsilon
    return _RmsNorm.apply(*arguments) if torch.is_grad_enabled() else _normalised(*arguments)[0]


def _normalised(inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The norm's output, and what it multiplied each row by."""
    lengths = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
    scales = lengths.square_().div_(len(weight)).add_(epsilon).rsqrt_()
    return (inputs * scales).mul_(weight), scales


class _RmsNorm(torch.autograd.Function):
    """torch has no fused RMS norm for a CPU, but its layer norm's backward pass differs by one term only."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        outputs, scales = _normalised(inputs, weight, epsilon)
        ctx.save_for_backward(inputs, weight, scales)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, weight, scales = ctx.saved_tensors
        wanted, grad = [True, ctx.needs_input_grad[1], False], grad.contiguous()
        inputs_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, inputs, weight.shape, torch.zeros_like(scales), scales, weight, None, wanted
        )
        for_the_mean = (grad @ weight).unsqueeze(-1) * scales / len(weight)
        return inputs_grad.add_(for_the_mean), weight_grad, None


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
