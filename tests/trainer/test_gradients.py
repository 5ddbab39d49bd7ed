"""The tuned path against a plain reference that runs one sequence at a time through the stock model."""

from dataclasses import replace

import peft
import pytest
import torch
from tiny import (
    EOS,
    count_tokens,
    make_module,
    make_policy,
    make_requests,
    make_samples,
    make_trainer,
    reference_logprobs,
)
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TopKLogitsWarper, TopPLogitsWarper

from skerry.config.learning import IpoConfig
from skerry.config.schema import LoraConfig
from skerry.model import logprobs
from skerry.model.policy import TUNED_ARCHITECTURES, Policy
from skerry.model.tree import PrefixTree


def reference_gradients(module, samples):
    total = sum(len(sample.completion) for sample in samples)
    for sample in samples:
        ours = reference_logprobs(module, sample.prompt, sample.completion, sample.temperature)
        ratio = (ours - torch.tensor(sample.sampler_logprobs)).exp()
        (-(torch.tensor(sample.advantages) * ratio).sum() / total).backward()
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def assert_gradients(trainer, expected, tolerance=2e-5):
    scale = max(grad.abs().max() for grad in expected.values())
    assert scale > 1e-3
    for name, master in trainer.optimizer.masters.items():
        torch.testing.assert_close(master.grad, expected[name], atol=tolerance * scale, rtol=0, msg=name)


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
@pytest.mark.parametrize("architecture", sorted(TUNED_ARCHITECTURES))
def test_tuned_gradients_equal_the_reference_for_any_micro_batch(architecture, temperature):
    policy = make_policy(architecture, vocab_size=12)
    requests = [replace(r, max_tokens=4 + r.seed % 6) for r in make_requests(temperature)]
    samples = make_samples(policy, requests)
    for sample in samples[::3]:  # a last EOS, which is also the pad token, must be trained
        sample.completion[-1] = EOS
        stock = reference_logprobs(
            make_module(architecture, vocab_size=12), sample.prompt, sample.completion, temperature
        )
        sample.sampler_logprobs[-1] = stock[-1].item()
    expected = reference_gradients(make_module(architecture, vocab_size=12), samples)
    assert len({len(sample.completion) for sample in samples}) > 1
    for tokens in [1, 40, 135, 10_000]:
        trainer = make_trainer(policy, micro_batch_tokens=tokens)
        metrics = trainer.backward(samples, count_tokens(samples))
        assert_gradients(trainer, expected)
        assert metrics["mismatch_kl"] < 1e-6
    assert policy.tuned
    assert metrics["forward_tokens"] == len(PrefixTree([sample.ids[:-1] for sample in samples]).ids)
    assert metrics["forward_tokens"] < sum(len(sample.ids) for sample in samples) / 2


@pytest.mark.parametrize(
    "change", [{"sliding_window": 512}, {"attn_logit_softcapping": None}, {"final_logit_softcapping": None}]
)
def test_gemmas_window_and_caps_matter_in_the_comparison(change):
    request = make_requests()[0]
    with_all, without = (make_module("gemma2", vocab_size=12, **settings) for settings in ({}, change))
    ours, theirs = (reference_logprobs(m, request.prompt, [3, 4, 5, 6]) for m in (with_all, without))
    assert with_all.config.sliding_window < len(request.prompt)
    assert (ours - theirs).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("bloom", {}),
        ("mamba", {}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
    ],
)
def test_other_architectures_get_the_plain_path_and_the_same_gradients(architecture, changes):
    policy = make_policy(architecture, vocab_size=12, **changes)
    samples = make_samples(policy, make_requests(0.7, lengths=(9, 14)))
    trainer = make_trainer(policy)
    assert not policy.tuned
    assert trainer.backward(samples, count_tokens(samples))["mismatch_kl"] < 1e-6
    assert_gradients(
        trainer, reference_gradients(make_module(architecture, vocab_size=12, **changes), samples)
    )


def test_a_listed_architecture_that_behaves_otherwise_gets_the_plain_path():
    module = make_module()
    module.register_forward_hook(lambda _, __, output: replace(output, logits=output.logits * 2))
    assert not Policy(module, frozenset([EOS])).tuned


def test_samples_of_two_temperatures_train_together():
    policy = make_policy(vocab_size=12)
    samples = make_samples(policy, make_requests(0.6) + make_requests(1.3))
    trainer = make_trainer(policy)
    trainer.backward(samples, count_tokens(samples))
    assert_gradients(trainer, reference_gradients(make_module(vocab_size=12), samples))


def test_recomputed_logit_chunks_give_the_same_gradients(monkeypatch):
    monkeypatch.setitem(logprobs.CHUNK_LOGITS, "cpu", 24)
    policy = make_policy("gemma2", vocab_size=12)
    samples = make_samples(policy, make_requests())
    trainer = make_trainer(policy)
    trainer.backward(samples, count_tokens(samples))
    assert_gradients(trainer, reference_gradients(make_module("gemma2", vocab_size=12), samples))


def test_bfloat16_compute_sums_gradients_in_float32():
    policy = Policy(make_module(vocab_size=12).bfloat16(), frozenset([EOS]))
    samples = make_samples(policy, make_requests())
    trainer = make_trainer(policy, micro_batch_tokens=40)
    assert trainer.backward(samples, count_tokens(samples))["mismatch_kl"] < 1e-3
    assert policy.tuned
    assert_gradients(trainer, reference_gradients(make_module(vocab_size=12), samples), tolerance=0.1)


def test_packed_samples_do_not_see_each_other():
    policy = make_policy(vocab_size=12)
    samples = make_samples(policy, make_requests())
    before, _ = logprobs.completion_logprobs(policy, samples)
    changed = len(samples[0].completion)
    samples[0].completion = [11 - token % 3 for token in samples[0].completion]
    after, _ = logprobs.completion_logprobs(policy, samples)
    assert (before[:changed] - after[:changed]).abs().max() > 0.01
    torch.testing.assert_close(before[changed:], after[changed:])


def test_no_tensor_is_tokens_by_vocabulary():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.elements = max(self.elements, result.numel())
            return result

    policy = make_policy(vocab_size=150_000)
    samples = make_samples(policy, make_requests(lengths=(9,), group_size=8, max_tokens=64))
    trainer = make_trainer(policy)
    with Largest() as largest:
        metrics = trainer.backward(samples, count_tokens(samples))
    assert metrics["trained_tokens"] == 512
    assert 150_000 < largest.elements < 64 * 150_000


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
@pytest.mark.parametrize(("top_k", "top_p"), [(4, 1.0), (0, 0.8), (6, 0.8)])
def test_sampler_and_trainer_renormalise_over_the_same_kept_tokens(architecture, top_k, top_p):
    policy, module = make_policy(architecture, vocab_size=12), make_module(architecture, vocab_size=12)
    samples = make_samples(
        policy, [replace(r, top_k=top_k, top_p=top_p) for r in make_requests(1.3, lengths=(9, 14))]
    )
    trainer = make_trainer(policy, micro_batch_tokens=30)
    assert trainer.backward(samples, count_tokens(samples))["mismatch_kl"] < 1e-6
    for sample in samples:
        logits = module(torch.tensor([sample.ids])).logits[0, len(sample.prompt) - 1 : -1] / 1.3
        logits = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 12)(None, logits))
        assert [sorted(kept) for kept in sample.kept] == [
            row.isfinite().nonzero()[:, 0].tolist() for row in logits
        ]
        ours = logits.log_softmax(-1)[range(len(logits)), sample.completion]
        assert sample.sampler_logprobs == pytest.approx(ours.tolist(), abs=1e-4)
        (-(torch.tensor(sample.advantages) * ours).sum() / count_tokens(samples)["rl"]).backward()
    assert_gradients(trainer, {name: p.grad for name, p in module.named_parameters()})


def moved(policy):
    """The same nudge to whatever is trained. It also makes LoRA's second factor other than zero."""
    generator = torch.Generator().manual_seed(1)
    for parameter in policy.module.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)
    return {name: parameter.detach() for name, parameter in policy.module.named_parameters()}


@pytest.mark.parametrize("architecture", sorted(TUNED_ARCHITECTURES))
def test_gradients_are_right_where_norms_and_biases_have_left_their_first_values(architecture):
    policy, reference = make_policy(architecture, vocab_size=12), make_module(architecture, vocab_size=12)
    for name, parameter in policy.module.named_parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn(parameter.shape)
            reference.get_parameter(name).data.copy_(parameter)
    trainer, samples = make_trainer(policy), make_samples(policy, make_requests())
    assert trainer.backward(samples, count_tokens(samples))["mismatch_kl"] < 1e-6
    assert policy.tuned
    assert_gradients(trainer, reference_gradients(reference, samples))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
def test_lora_on_the_tuned_path_gives_pefts_gradients(architecture, checkpointing):
    policy = make_policy(architecture, vocab_size=12, lora=LoraConfig(rank=4))
    settings = peft.LoraConfig(
        r=4, lora_alpha=8, target_modules="all-linear", fan_in_fan_out=architecture == "gpt2"
    )
    reference = (
        peft.get_peft_model(make_module(architecture, vocab_size=12), settings).eval().get_base_model()
    )
    assert not reference.load_state_dict(moved(policy), strict=False).unexpected_keys
    trainer = make_trainer(policy, micro_batch_tokens=40, activation_checkpointing=checkpointing)
    samples = make_samples(policy, make_requests())
    assert trainer.backward(samples, count_tokens(samples))["mismatch_kl"] < 1e-6
    assert policy.tuned and all("lora_" in name for name in trainer.optimizer.masters)
    assert_gradients(
        trainer, {k: v for k, v in reference_gradients(reference, samples).items() if v is not None}
    )


def test_activation_checkpointing_runs_layers_again_and_changes_no_gradient():
    policy, calls = make_policy(vocab_size=12), []
    samples = make_samples(policy, make_requests())
    trainer = make_trainer(policy, activation_checkpointing=True)
    policy.module.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(1))
    trainer.backward(samples, count_tokens(samples))
    assert len(calls) == 2
    assert_gradients(trainer, reference_gradients(make_module(vocab_size=12), samples))


@pytest.mark.parametrize("lora", [None, LoraConfig(rank=4)])
def test_the_kl_option_measures_against_the_starting_model(lora):
    policy, start = make_policy(vocab_size=12, lora=lora), make_module(vocab_size=12)
    trainer = make_trainer(policy, IpoConfig(kl_beta=0.5))
    moved(policy)
    samples, gaps = make_samples(policy, make_requests()), []
    for sample in samples:
        sample.advantages = [0.0] * len(sample.completion)
        gaps += [
            reference_logprobs(start, sample.prompt, sample.completion)
            - torch.tensor(sample.sampler_logprobs)
        ]
    gap = torch.cat(gaps).detach()
    expected = 0.5 * (gap.exp() - gap - 1).mean().item()
    assert expected > 1e-4
    assert trainer.backward(samples, count_tokens(samples))["loss"] == pytest.approx(expected, rel=1e-3)
