from hashlib import sha256

import pytest
import torch
from safetensors.torch import save

from skerry.errors import Damaged
from skerry.sync.wire import decode, encode

SIZE = 100_003


def test_the_compressed_format_is_over_ten_times_smaller_and_keeps_most_of_a_change():
    change = torch.randn(SIZE, generator=torch.Generator().manual_seed(0))
    content, _, owed = encode(change, None, "compressed")
    assert len(encode(change, None, "float32")[0]) > 14 * len(content)
    assert torch.equal(owed, change - decode(content, SIZE, "compressed"))
    assert owed.square().mean() < 0.125  # the best two-bit code for a Gaussian leaves 0.1175


@pytest.mark.parametrize("wire", ["float32", "bfloat16", "compressed"])
@pytest.mark.parametrize("power", [1, 5])
def test_what_a_file_leaves_out_goes_with_later_ones_and_does_not_build_up(wire, power):
    torch.manual_seed(0)
    wanted, received, owed = torch.zeros(SIZE), torch.zeros(SIZE), None
    for _ in range(40):
        change = torch.randn(SIZE) ** power * 1e-5
        content, _, owed = encode(change, owed, wire)
        wanted += change
        received += decode(content, SIZE, wire)
    assert torch.allclose(received + (0 if owed is None else owed), wanted, atol=1e-7)
    assert (wanted - received).norm() < 2 * change.norm()


@pytest.mark.parametrize("wire", ["float32", "bfloat16", "compressed"])
def test_zero_stays_zero_and_another_size_or_format_is_refused(wire):
    content = encode(torch.zeros(300), None, wire).content
    assert not decode(content, 300, wire).any()
    other = "bfloat16" if wire == "float32" else "float32"
    for arguments in [(content, 3000, wire), (content, 300, other), (content[:-1], 300, wire)]:
        with pytest.raises(Damaged):
            decode(*arguments)


@pytest.mark.parametrize("size", [1, 30, 300, 3000, SIZE])
def test_a_float32_file_is_the_one_that_safetensors_writes(size):
    change = torch.randn(size)
    assert encode(change, None, "float32").content == save({"values": change})


def test_the_compressed_bits_are_those_of_stored_runs():
    change = (torch.arange(1_200_003) ** 2 % 1009 - 500) / 64
    content, values, _ = encode(change, None, "compressed")
    assert sha256(content).hexdigest()[:16] == "ff3b35cdf4c4e19b"
    assert sha256(values.numpy()).hexdigest()[:16] == "3ecf3e2c30593662"


def test_the_compressed_bits_do_not_depend_on_the_threads():
    change, threads, files = torch.randn(3_000_000), torch.get_num_threads(), set()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            files.add(encode(change, None, "compressed")[0])
    finally:
        torch.set_num_threads(threads)
    assert len(files) == 1
