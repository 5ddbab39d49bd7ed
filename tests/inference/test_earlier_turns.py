import asyncio
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from tiny import make_module, make_policy, make_requests, reference_logprobs

from skerry.concurrency import gather
from skerry.config.inference import LocalInferenceConfig
from skerry.inference.compute import Compute
from skerry.inference.local import LocalEngine

REQUESTS = [replace(request, multi_turn=True) for request in make_requests()]


def on_engine(policy, scenario, **settings):
    with closing(Compute()) as compute:
        return asyncio.run(scenario(LocalEngine(policy, LocalInferenceConfig(**settings), compute)))


async def three_turns(engine, request):
    turns = []
    for turn in range(3):
        turns.append((request, completion := await engine.generate(request)))
        request = replace(
            request, prompt=(*request.prompt, *completion.ids, 7, 8, 9), seed=request.seed + turn
        )
    return turns


def assert_exact(module, turns):
    for request, completion in turns:
        expected = reference_logprobs(module, request.prompt, completion.ids)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=2e-4)


def count_tokens(policy):
    seen = []
    policy.module.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    return seen


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("llama", {}), ("gemma2", {}), ("gpt2", {}), ("bloom", {}), ("llama", {"cache_gb": 1e-4})],
)
def test_later_turns_have_the_stock_models_logprobs(architecture, settings):
    policy = make_policy(architecture, vocab_size=12)
    episodes = on_engine(policy, lambda engine: gather(three_turns(engine, r) for r in REQUESTS), **settings)
    assert_exact(make_module(architecture, vocab_size=12), [turn for turns in episodes for turn in turns])


def test_a_later_turn_computes_only_what_is_new():
    policy = make_policy()
    seen = count_tokens(policy)
    episodes = on_engine(policy, lambda engine: gather(three_turns(engine, r) for r in REQUESTS))
    sequences = [(*request.prompt, *completion.ids[:-1]) for *_, (request, completion) in episodes]
    assert sum(seen) == len({s[: n + 1] for s in sequences for n in range(len(s))})


@pytest.mark.parametrize("change", ["publish", "training"])
def test_new_weights_never_meet_old_keys(change):
    policy, new = make_policy(), make_module(seed=1)

    async def scenario(engine):
        await engine.publish(0, None)
        await three_turns(engine, REQUESTS[-1])
        if change == "training":
            async with engine.training():
                policy.module.load_state_dict(new.state_dict())
        else:
            policy.module.load_state_dict(new.state_dict())
            await engine.publish(1, None)
        return await three_turns(engine, REQUESTS[-1])

    with torch.no_grad():
        assert_exact(new, on_engine(policy, scenario))


def test_a_long_turn_does_not_hold_up_another_episode_and_is_none_the_worse():
    policy, long = make_policy(stop_ids=()), replace(REQUESTS[0], max_tokens=300)
    alone = on_engine(policy, lambda engine: engine.generate(long))

    async def scenario(engine):
        slow = asyncio.create_task(engine.generate(long))
        await three_turns(engine, REQUESTS[5])
        return slow.done(), await slow

    was_done, completion = on_engine(policy, scenario)
    assert not was_done and completion.ids == alone.ids
    assert_exact(make_module(), [(long, completion)])
