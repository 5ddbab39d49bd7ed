import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import EOS, count_tokens, make_module, make_requests, make_samples, make_trainer

from skerry.model.policy import Policy
from skerry.services.transfer import Mismatch, Receiver, Sender
from skerry.storage.location import Location


@pytest.fixture
def link(tmp_path, root):
    """A trainer whose weights are as small as a large model's, so that many of them move."""

    class Link:
        def __init__(self, dtype=torch.bfloat16):
            module = make_module(
                vocab_size=12, hidden_size=256, intermediate_size=512, initializer_range=0.02
            )
            self.trainer = make_trainer(Policy(module.to(dtype), frozenset([EOS])))
            self.samples = make_samples(self.trainer.policy, make_requests(lengths=(9,)))
            self.sender = Sender()

        def send(self):
            self.trainer.step(self.samples, count_tokens(self.samples), 1e-6)
            version = self.trainer.version
            self.trainer.export(folder := tmp_path / f"trainer-{version}")
            return self.sender.send(folder, version, [-1.5], root / str(version))

        def is_rebuilt(self, receiver, source=None):
            folder = tmp_path / f"replica-{id(receiver)}-{self.trainer.version}"
            assert receiver.rebuild(source or root / str(self.trainer.version), folder) == [-1.5]
            found = load_file(folder / "model.safetensors")
            pairs = [(found[name], p.detach()) for name, p in self.trainer.policy.module.named_parameters()]
            return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)

    return Link


def test_a_bfloat16_update_moves_a_twentieth_of_the_bytes_and_arrives_bit_for_bit(link, root):
    link, replica = link(), Receiver()
    whole = link.send()
    assert link.is_rebuilt(replica)
    for version in range(2, 6):
        size = link.send()
        assert size == sum(file["size"] for file in (root / str(version)).files().values()) < whole / 20
        assert link.is_rebuilt(replica)


def test_a_patch_spans_chunks_in_which_nothing_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr("skerry.services.transfer._CHUNK_WORDS", 1000)
    sender, receiver, weights = Sender(), Receiver(), torch.ones(50_500, dtype=torch.bfloat16)
    for version, places in enumerate([[], [3, 20_000, 50_499], [], [7_000]]):
        weights[places] *= -3
        (folder := tmp_path / f"trainer-{version}").mkdir()
        save_file({"weights": weights}, folder / "model.safetensors")
        size = sender.send(folder, version, [], store := Location(tmp_path / f"store-{version}"))
        receiver.rebuild(store, folder := tmp_path / f"replica-{version}")
        assert torch.equal(load_file(folder / "model.safetensors")["weights"], weights)
        assert (size < 50_000) == (version > 0)


def test_weights_that_all_change_are_sent_whole(link):
    link = link(torch.float32)
    assert link.send() == link.send() and link.is_rebuilt(Receiver())


def test_a_late_replica_is_refused_a_patch_and_takes_a_whole_copy(link, root):
    link, late = link(), Receiver()
    link.send(), link.send()
    with pytest.raises(Mismatch, match="patches version 1"):
        link.is_rebuilt(late)
    link.sender.send_whole(root / "whole")
    assert link.is_rebuilt(late, root / "whole")
    link.send()
    assert link.is_rebuilt(late)


@pytest.mark.parametrize("place", [0.01, 0.5, 1])
def test_a_damaged_patch_is_noticed(link, root, place):
    link, replica = link(), Receiver()
    link.send()
    link.is_rebuilt(replica)
    link.send()
    patch = bytearray((file := root / "2/model.safetensors").read_bytes())
    patch[int(place * (len(patch) - 1))] ^= 0xFF
    file.write_bytes(bytes(patch))
    with pytest.raises(Mismatch, match="checksums"):
        link.is_rebuilt(replica)
