import asyncio
from collections import Counter

import pytest
import torch
from tiny import (
    END_OF_TURN,
    EOS,
    count_tokens,
    generate,
    make_module,
    make_policy,
    make_requests,
    make_samples,
    make_trainer,
)

from skerry.config.inference import LocalInferenceConfig
from skerry.config.schema import LoraConfig
from skerry.episodes import Request
from skerry.errors import UserError
from skerry.inference.compute import Compute
from skerry.inference.local import LocalEngine
from skerry.inference.sequences import quantiles
from skerry.model import cpu
from skerry.model.policy import Policy


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "bloom"])
def test_greedy_output_is_transformers_own(architecture):
    requests = make_requests(temperature=0, group_size=1, max_tokens=12)
    module = make_module(architecture)
    for request, completion in zip(requests, generate(make_policy(architecture), requests), strict=True):
        ids = torch.tensor([request.prompt])
        expected = module.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False
        )
        assert completion.ids == expected[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [("llama", None), ("qwen2", None), ("gpt2", None), ("qwen3", LoraConfig(rank=4))],
)
def test_a_long_wave_on_packed_weights_draws_the_same_tokens_and_follows_an_update(
    architecture, lora, monkeypatch
):
    policy, requests = make_policy(architecture, stop_ids=(), lora=lora), make_requests(max_tokens=40)
    before = generate(policy, requests)
    for parameter in policy.module.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape)
    packed = generate(policy, requests)
    monkeypatch.setattr(cpu, "MOST_PACKED_BYTES", 0)
    for old, ours, plain in zip(before, packed, generate(policy, requests), strict=True):
        assert old.ids != ours.ids == plain.ids
        assert ours.logprobs == pytest.approx(plain.logprobs, abs=1e-4)


def test_tokens_follow_the_tempered_distribution():
    prompt, count = (0, 5, 6), 4000
    requests = [Request(prompt, 1, 0.7, seed) for seed in range(count)]
    drawn = Counter(c.ids[0] for c in generate(make_policy(vocab_size=12), requests, max_sequences=count))
    expected = (make_module(vocab_size=12)(torch.tensor([prompt])).logits[0, -1] / 0.7).softmax(-1) * count
    assert sum((drawn[token] - n) ** 2 / n for token, n in enumerate(expected.tolist())) < 31.3  # p = 0.001


@pytest.mark.parametrize("vocabulary", [5, 128, 1000])
def test_drawing_by_blocks_finds_the_token_of_one_running_sum_and_never_an_excluded_one(vocabulary):
    generator = torch.Generator().manual_seed(0)
    probabilities = torch.randn(6, vocabulary, generator=generator).mul(3).softmax(-1)
    probabilities[:, ::2] = probabilities[:, 100:300] = probabilities[:, -1] = 0
    shares = torch.rand(6, 500, generator=generator, dtype=torch.float64)
    expected = probabilities.double().cumsum(-1)
    assert quantiles(probabilities, shares).equal(torch.searchsorted(expected, shares * expected[:, -1:]))
    ends = quantiles(probabilities, shares.new_tensor([[0, 1 - 2**-53]] * 6))
    assert (probabilities.gather(1, ends) > 0).all()


def test_large_key_biases_do_not_blur_attention_in_bfloat16():
    module = make_module("qwen2", use_sliding_window=False, max_window_layers=2).bfloat16()
    module.set_attn_implementation("sdpa")
    for layer in module.model.layers:  # as in Qwen2.5, on the dimensions that RoPE turns slowest
        layer.self_attn.k_proj.bias.data[3::4] = 100
        layer.self_attn.q_proj.bias.data[3::4] = 50
    policy, requests = Policy(module, frozenset()), make_requests(lengths=(9, 14))
    samples = make_samples(policy, requests)
    assert policy.tuned
    assert make_trainer(policy).backward(samples, count_tokens(samples))["mismatch_kl"] < 2e-3


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_every_stop_id_finishes_a_sample_and_none_is_forced(architecture):
    policy = make_policy(architecture, stop_ids=(EOS, END_OF_TURN), vocab_size=12)
    completions = generate(policy, make_requests(2.0, group_size=16, max_tokens=4))
    assert {c.ids[-1] for c in completions if not c.truncated} == {EOS, END_OF_TURN}
    assert any(c.truncated for c in completions)
    for completion in completions:
        spoken = completion.ids if completion.truncated else completion.ids[:-1]
        assert not {EOS, END_OF_TURN} & set(spoken)
        assert len(completion.ids) == 4 or not completion.truncated


@pytest.mark.parametrize("limit", [{"max_sequences": 1}, {"max_sequences": 5}, {"cache_gb": 2e-5}])
def test_a_requests_tokens_do_not_depend_on_its_batch(limit):
    policy, requests = make_policy(vocab_size=12), make_requests() + make_requests(0.5, max_tokens=3)
    assert [c.ids for c in generate(policy, requests, **limit)] == [c.ids for c in generate(policy, requests)]


def test_the_model_runs_once_on_each_distinct_prefix():
    policy, requests, seen = make_policy(vocab_size=12), make_requests(0.6, group_size=8), []
    policy.module.model.embed_tokens.register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    sequences = [(*r.prompt, *c.ids[:-1]) for r, c in zip(requests, generate(policy, requests), strict=True)]
    assert sum(seen) == len({s[: n + 1] for s in sequences for n in range(len(s))})


def test_a_cancelled_request_leaves_the_others_and_the_engine_working():
    policy, requests = make_policy(), make_requests()
    engine = LocalEngine(policy, LocalInferenceConfig(), Compute())

    async def scenario():
        tasks = [asyncio.create_task(engine.generate(request)) for request in requests]
        await asyncio.sleep(0)
        tasks[0].cancel()
        rest = await asyncio.gather(*tasks[1:])
        return [await engine.generate(requests[0]), *rest]

    assert [c.ids for c in asyncio.run(scenario())] == [c.ids for c in generate(policy, requests)]


def test_damaged_weights_give_a_message():
    policy = make_policy()
    policy.module.model.norm.weight.data[0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        generate(policy, make_requests())
