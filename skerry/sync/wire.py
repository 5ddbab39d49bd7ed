"""The formats in which a change of weights travels. A change is one flat float32 tensor.

Only elementwise operations are used, so every machine gets the same bits, and an audit can repeat them.
"""

import json
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from torch.nn.functional import pad

from skerry.config.islands import Wire
from skerry.errors import Damaged

_BLOCK = 128
_ROWS = 4096  # the blocks that are worked on at once, which then stay in the CPU's cache
_THRESHOLD = 1.25  # of a block's mean magnitude: about the best cut for Gaussian values
_LARGEST = 1e18  # beyond which a sum of changes might overflow


class Encoded(NamedTuple):
    content: bytes
    values: Tensor  # what decoding it gives
    owed: Tensor | None  # what a lossy format leaves for the next file


def encode(change: Tensor, owed: Tensor | None, wire: Wire) -> Encoded:
    """The file for `change` and what earlier files left `owed`."""
    if wire == "float32":
        return Encoded(_float32_header(len(change)) + change.numpy().data, change, None)
    wanted = change if owed is None else change + owed
    tensors = {"values": wanted.bfloat16()} if wire == "bfloat16" else _compress(wanted)
    values = _values(tensors, len(wanted))
    return Encoded(save(tensors), values, wanted - values)


def decode(content: bytes, size: int, wire: Wire) -> Tensor:
    problem = Damaged(f"it does not hold {size} values in the format {wire}")
    if wire == "float32":
        if not content.startswith(header := _float32_header(size)) or len(content) != len(header) + 4 * size:
            raise problem
        return torch.from_numpy(np.frombuffer(content, np.float32, offset=len(header)).copy())
    try:
        tensors = load(content)
    except (SafetensorError, KeyError, ValueError):
        raise problem from None
    blocks = -(-size // _BLOCK)
    expected = {
        "bfloat16": {"values": (torch.bfloat16, (size,))},
        "compressed": {
            "codes": (torch.uint8, (blocks, _BLOCK // 4)),
            "levels": (torch.bfloat16, (blocks, 2)),
        },
    }
    if {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()} != expected[wire]:
        raise problem
    return _values(tensors, size)


def is_finite(values: Tensor) -> bool:
    return all(abs(bound.item()) < _LARGEST for bound in values.aminmax())


def _float32_header(size: int) -> bytes:
    """As safetensors writes it. The library's own copies of a file take longer than hashing it."""
    entry = {"dtype": "F32", "shape": [size], "data_offsets": [0, 4 * size]}
    header = json.dumps({"values": entry}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header


def _compress(values: Tensor) -> dict[str, Tensor]:
    """Two bits a value: its sign, and whether it is among its block's large or small ones.

    Each kind is sent as its mean magnitude. That is a projection, so what is owed cannot build up.
    """
    codes, levels = zip(*map(_compress_blocks, values.split(_ROWS * _BLOCK)), strict=True)
    return {"codes": torch.cat(codes), "levels": torch.cat(levels)}


def _compress_blocks(values: Tensor) -> tuple[Tensor, Tensor]:
    """The flags are floats, as torch is several times slower with bools. Their sums are exact."""
    blocks = pad(values, (0, -len(values) % _BLOCK)).view(-1, _BLOCK)
    sizes = blocks.abs()
    total = _row_sums(sizes)
    is_large = sizes.clone().gt_(total * (_THRESHOLD / _BLOCK))
    count, large = is_large.sum(1, keepdim=True), _row_sums(sizes.mul_(is_large))
    levels = torch.cat([(total - large) / (_BLOCK - count), large / count.clamp(min=1)], 1)
    first, second, third, fourth = is_large.add_(blocks.clone().lt_(0), alpha=2).chunk(4, 1)
    return (first + 4 * second + 16 * third + 64 * fourth).byte(), levels.bfloat16()


def _values(tensors: dict[str, Tensor], size: int) -> Tensor:
    if "values" in tensors:
        return tensors["values"].float()
    values = torch.empty(len(tensors["codes"]), _BLOCK)
    pieces = (tensor.split(_ROWS) for tensor in (values, tensors["codes"], tensors["levels"].float()))
    for blocks, codes, levels in zip(*pieces, strict=True):
        choices = torch.cat([levels, -levels], 1)
        torch.gather(
            choices, 1, torch.cat([codes >> shift & 3 for shift in (0, 2, 4, 6)], 1).long(), out=blocks
        )
    return values.flatten()[:size]


def _row_sums(rows: Tensor) -> Tensor:
    while rows.shape[1] > 1:
        rows = torch.add(*rows.chunk(2, 1))
    return rows
