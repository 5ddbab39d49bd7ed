import copy
import math

import pytest
import torch
from tiny import EOS, count_tokens, make_module, make_policy, make_requests, make_samples, make_trainer
from transformers import AutoModelForCausalLM

from skerry.config.schema import OptimizerConfig
from skerry.errors import UserError
from skerry.model import logprobs
from skerry.model.policy import Policy
from skerry.trainer.schedule import learning_rate


def fresh(dtype=torch.float32, **settings):
    return make_trainer(Policy(make_module(vocab_size=12).to(dtype), frozenset([EOS])), **settings)


def step(trainer, change=lambda sample: None, lr=1e-3):
    samples = make_samples(trainer.policy, make_requests())
    for sample in samples:
        change(sample)
    return trainer.step(samples, count_tokens(samples), lr)


def state(trainer, folder):
    folder.mkdir(exist_ok=True)
    trainer.save(folder)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_update_is_clipped_adamw():
    trainer, reference = fresh(), make_module(vocab_size=12)
    adamw = torch.optim.AdamW(reference.parameters(), lr=1e-3, weight_decay=0.01)
    for scale in (100.0, 0.01):
        samples = make_samples(trainer.policy, make_requests())
        for sample in samples:
            sample.advantages = [scale * value for value in sample.advantages]
        trainer.backward(samples, count_tokens(samples))
        for name, parameter in reference.named_parameters():
            parameter.grad = trainer.optimizer.masters[name].grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0).item()
        adamw.step()
        assert trainer.step(samples, count_tokens(samples), 1e-3).metrics["grad_norm"] == pytest.approx(
            norm, 1e-4
        )
    torch.testing.assert_close(trainer.optimizer.masters, dict(reference.named_parameters()))


@pytest.mark.parametrize("advantage", [0.0, math.nan, 1e38])
def test_no_gradient_or_a_non_finite_one_changes_nothing(advantage, tmp_path):
    trainer = fresh()
    step(trainer)
    before = state(trainer, tmp_path)
    update = step(trainer, lambda sample: setattr(sample, "advantages", [advantage] * len(sample.completion)))
    assert (update.version, update.mismatch_kl) == (1, None)
    assert state(trainer, tmp_path) == before


def test_a_sampler_that_disagrees_stops_the_step(tmp_path):
    trainer = fresh()
    before = state(trainer, tmp_path)
    with pytest.raises(UserError, match="mismatch_kl"):
        step(trainer, lambda sample: setattr(sample, "temperature", 0.5))
    assert state(trainer, tmp_path) == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loaded_trainer_goes_on_bit_for_bit_and_stays_tied(dtype, tmp_path):
    first, second = fresh(dtype), fresh(dtype)
    step(first)
    first.save(tmp_path)
    second.load(tmp_path)
    assert step(first) == step(second)
    assert state(first, tmp_path / "a") == state(second, tmp_path / "b")
    second.policy.save(tmp_path / "model")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert exported.dtype == dtype
    for module in (second.policy.module, exported):
        assert module.lm_head.weight is module.model.embed_tokens.weight
    torch.testing.assert_close(exported.state_dict(), second.policy.module.state_dict(), atol=0, rtol=0)


def test_updates_too_small_for_bfloat16_add_up_in_the_masters():
    trainer = fresh(torch.bfloat16)
    norm = trainer.policy.module.model.norm.weight
    step(trainer, lr=1e-6)
    assert torch.all(norm == 1)
    assert (trainer.optimizer.masters["model.norm.weight"] != 1).any()


def test_out_of_memory_halves_the_micro_batch_and_that_is_saved(monkeypatch, tmp_path):
    real = logprobs.predicting_states

    def limited(policy, batch):
        if len(batch) > 8:
            raise torch.OutOfMemoryError
        return real(policy, batch)

    expected = step(fresh(micro_batch_tokens=128))
    monkeypatch.setattr(logprobs, "predicting_states", limited)
    trainer, resumed = fresh(micro_batch_tokens=512), fresh(micro_batch_tokens=512)
    assert step(trainer) == expected
    trainer.save(tmp_path)
    resumed.load(tmp_path)
    assert resumed.micro_batch_tokens == 128


def test_out_of_memory_on_one_sequence_says_what_to_lower(monkeypatch):
    monkeypatch.setattr(logprobs, "predicting_states", lambda *_: torch.empty(2**60, dtype=torch.int8))
    with pytest.raises(UserError, match="max_tokens"):
        step(trainer := fresh(micro_batch_tokens=512))
    assert trainer.micro_batch_tokens == 512


def test_samples_without_signal_cost_no_forward_pass_but_stay_in_the_count():
    policy = make_policy(vocab_size=12)
    samples = make_samples(policy, make_requests())
    idle = copy.deepcopy(samples)
    for sample in idle:
        sample.advantages = [0.0] * len(sample.completion)
    alone = fresh().step(samples, count_tokens(samples), 1e-3).metrics
    diluted = fresh().step(samples + idle, count_tokens(samples + idle), 1e-3).metrics
    assert diluted["trained_tokens"] == alone["trained_tokens"]
    assert diluted["grad_norm"] == pytest.approx(alone["grad_norm"] / 2)


def test_samples_older_than_the_limit_are_never_trained():
    trainer = fresh()
    step(trainer)
    with pytest.raises(UserError, match="missed a publish"):
        step(trainer, lambda sample: setattr(sample, "policy_version", 0))
    assert trainer.version == 1


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_schedules(schedule, rates):
    config = OptimizerConfig(lr=1, schedule=schedule, warmup_steps=2)
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx(rates, abs=1e-6)
