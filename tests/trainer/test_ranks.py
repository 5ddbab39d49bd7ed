"""Two real processes on gloo, beside one."""

import pickle
import socket
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny import EOS, count_tokens, make_module, make_requests, make_samples
from transformers import AutoModelForCausalLM

from skerry.algorithms.objective import Objective
from skerry.config.learning import CriticConfig, IpoConfig
from skerry.config.schema import LoraConfig, OptimizerConfig, TrainerConfig
from skerry.hosts.ranks import Ranks
from skerry.model.policy import Policy
from skerry.trainer.layout import OneRank
from skerry.trainer.trainer import Trainer

CASES = {
    "one micro-batch": {},
    "uneven micro-batches": {"micro_batch_tokens": 32},
    "activation checkpointing": {"activation_checkpointing": True, "micro_batch_tokens": 32},
    "a rank without samples": {"samples": 1},
    "kl to the start": {"kl_beta": 0.5},
    "lora of rank 1": {"lora": LoraConfig(rank=1), "kl_beta": 0.5},
    "plain path": {"architecture": "bloom"},
    "a critic": {"critic": CriticConfig(), "micro_batch_tokens": 32},
    "bfloat16": {"dtype": torch.bfloat16},
}


def build(
    layout,
    architecture="llama",
    dtype=torch.float32,
    lora=None,
    kl_beta=0,
    samples=99,
    critic=None,
    **settings,
):
    def policy(staged):
        module = make_module(architecture, vocab_size=13, tie_word_embeddings=True).to(dtype)
        return Policy(module, frozenset([EOS]), lora, staged=staged)

    config, objective = TrainerConfig(max_mismatch_kl=9, **settings), Objective(IpoConfig(kl_beta=kl_beta))
    load = partial(policy, not isinstance(layout, OneRank))
    trainer = Trainer(load(), config, OptimizerConfig(clip=0.1), objective, 0, layout, load, critic)
    made = make_samples(policy(False), make_requests())[:samples]
    return trainer, [replace(s, outcome=len(s.ids) % 2) for s in made] if critic else made


def work(layout, folder, case):
    """Two steps' gradients before clipping, then the checkpoint and the model."""
    trainer, samples = build(layout, **CASES[case])
    parameters, found = dict(trainer.policy.module.named_parameters()), []
    for _ in range(2):
        trainer.backward(samples, count_tokens(samples))
        masters = trainer.optimizer.masters
        gradients = {name: layout.whole(masters[name].grad, parameters[name]).clone() for name in masters}
        found.append((gradients, trainer.step(samples, count_tokens(samples), 1e-3)))
        probe = trainer.publish(None if layout.rank else folder / "model", samples[0])
    trainer.save(None if layout.rank else folder)
    probe += [value for values in trainer.values(samples) for value in values] if trainer.critic else []
    return found, probe


def rank_main(rank, meeting, folder):
    meeting = ("127.0.0.1", meeting) if rank else socket.socket(fileno=meeting)
    layout = Ranks(rank, 2, torch.device("cpu"), "127.0.0.1", meeting).layout
    results = {case: work(layout, folder / case, case) for case in CASES}
    resumed, _ = build(layout)
    resumed.load(None if rank else folder / "alone")
    resumed.save(None if rank else folder / "again")
    if not rank:
        (folder / "results").write_bytes(pickle.dumps(results))


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    work(OneRank(), folder / "alone", "one micro-batch")
    (folder / "again").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        meetings = [listener.fileno(), listener.getsockname()[1]]
        paths = [str(Path(__file__).parent), str(Path(__file__).parents[1])]
        code = f"import sys; sys.path[:0] = {paths}; from test_ranks import *; torch.set_num_threads(1); "
        ranks = [
            subprocess.Popen(
                [sys.executable, "-c", f"{code}rank_main({rank}, {meeting}, Path({str(folder)!r}))"],
                pass_fds=meetings[:1],
            )
            for rank, meeting in enumerate(meetings)
        ]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder, pickle.loads((folder / "results").read_bytes())


@pytest.mark.parametrize("case", CASES)
def test_gradients_before_clipping_are_equal_on_one_rank_and_on_two(two, case, tmp_path):
    (sharded, probe), (alone, expected) = two[1][case], work(OneRank(), tmp_path, case)
    tolerance = 3e-2 if case == "bfloat16" else 1e-5
    for (gradients, update), (reference, wanted) in zip(sharded, alone, strict=True):
        flat, exact = (torch.cat([g.flatten() for g in found.values()]) for found in (gradients, reference))
        assert list(gradients) == list(reference) and (flat - exact).norm() < tolerance * exact.norm()
        for name in {"grad_norm", "trained_tokens", "critic/loss", "critic/grad_norm"} & set(wanted.metrics):
            assert update.metrics[name] == pytest.approx(wanted.metrics[name], rel=tolerance)
    assert probe == pytest.approx(expected, abs=100 * tolerance)


def test_a_checkpoint_moves_between_one_rank_and_two_bit_for_bit(two, tmp_path):
    folder, (trainer, _) = two[0], build(OneRank())
    trainer.load(folder / "one micro-batch")
    trainer.save(tmp_path)
    assert trainer.version == 2
    for name in ("weights.safetensors", "optimizer.safetensors", "trainer.json"):
        assert (tmp_path / name).read_bytes() == (folder / "one micro-batch" / name).read_bytes()
        assert (folder / "again" / name).read_bytes() == (folder / "alone" / name).read_bytes()


def test_the_export_of_two_ranks_is_their_masters_with_embeddings_still_tied(two):
    folder = two[0] / "bfloat16"
    exported = AutoModelForCausalLM.from_pretrained(folder / "model")
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    masters = load_file(folder / "weights.safetensors")
    assert all(torch.equal(p, masters[name].bfloat16()) for name, p in exported.named_parameters())
