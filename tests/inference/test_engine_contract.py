"""What the local engine and real vLLM must both do."""

import asyncio
from contextlib import closing
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import END_OF_TURN, EOS, count_tokens, make_requests, make_trainer
from transformers import AutoModelForCausalLM

from skerry.concurrency import gather
from skerry.config.inference import LocalInferenceConfig, VllmConfig
from skerry.config.schema import LoraConfig, TrainerConfig
from skerry.episodes import Sample
from skerry.errors import UserError
from skerry.inference.local import LocalEngine
from skerry.inference.vllm import VllmEngine
from skerry.inference.vllm_process import Serving
from skerry.inference.vllm_server import VllmServer
from skerry.model.logprobs import completion_logprobs
from skerry.model.policy import load_policy
from skerry.model.source import find_model
from skerry.run.runtime import Runtime

BACKENDS = ["local", "local-lora", "vllm", "vllm-lora"]


@pytest.fixture
def rig(request, vllm_model, tmp_path):
    backend, source = request.param, find_model(str(vllm_model))
    lora = LoraConfig(rank=64) if "lora" in backend else None
    trainer = make_trainer(load_policy(source, TrainerConfig(), lora))
    with closing(Runtime()) as runtime:
        if "vllm" in backend:
            servers = request.getfixturevalue("vllm_servers")
            serving = Serving(
                source, "float32", 512, lora and lora.rank, (), 0, (), 0.9, sleeps="sleeps" in backend
            )
            config = VllmConfig(urls=[servers.frozen if lora else servers.full], outage_seconds=5)
            engine = VllmEngine(config, serving, tmp_path / "publish", tmp_path / "log")
            runtime.wait(engine.start())
        else:
            engine = LocalEngine(trainer.policy, LocalInferenceConfig(), runtime.compute)
        write = partial(runtime.compute.run, trainer.publish)

        def sample(requests):
            pairs = zip(requests, runtime.wait(gather(map(engine.generate, requests))), strict=True)
            return [
                Sample(
                    r.prompt, c.ids, c.logprobs, r.temperature, policy_version=c.policy_version, kept=c.kept
                )
                for r, c in pairs
            ]

        async def train(samples, lr):
            for index, one in enumerate(samples):
                one.advantages = [index % 2 - 0.5] * len(one.completion)
                one.weigh("rl")
            async with engine.training():
                return await runtime.compute.run(trainer.step, samples, count_tokens(samples), lr)

        def publish(writer=write):
            runtime.wait(engine.publish(trainer.version, writer))

        publish()
        yield SimpleNamespace(
            engine=engine, trainer=trainer, wait=runtime.wait, sample=sample, publish=publish, write=write,
            train=lambda samples, lr=3e-3: runtime.wait(train(samples, lr)),
        )  # fmt: skip
        runtime.wait(engine.aclose())


def on(*backends):
    return pytest.mark.parametrize("rig", backends or BACKENDS, indirect=True)


@torch.no_grad()
def trainers(rig, sample):
    return pytest.approx(completion_logprobs(rig.trainer.policy, [sample])[0].tolist(), abs=2e-4)


@on("local", "vllm")
@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1.0}, {"temperature": 0.7}, {"temperature": 1.3, "top_k": 8, "top_p": 0.8}],
    ids=str,
)
def test_logprobs_are_the_trainers(rig, settings):
    samples = rig.sample([replace(request, **settings) for request in make_requests()])
    for sample in samples:
        assert sample.sampler_logprobs == trainers(rig, sample)
    assert rig.train(samples).mismatch_kl < 1e-6


@on("local", "vllm")
def test_seeds_repeat_and_differ_and_every_stop_id_ends_a_sample(rig):
    requests = make_requests(2.0, lengths=(9,), group_size=48, max_tokens=48)
    completions = rig.wait(gather(map(rig.engine.generate, requests)))
    assert rig.wait(rig.engine.generate(requests[3])).ids == completions[3].ids
    assert len({tuple(c.ids) for c in completions if len(c.ids) > 2}) == sum(
        len(c.ids) > 2 for c in completions
    )
    assert {c.ids[-1] for c in completions if not c.truncated} == {EOS, END_OF_TURN}
    assert {len(c.ids) for c in completions if c.truncated} == {48}


@on("local", "vllm")
def test_greedy_output_ignores_the_models_own_sampling_defaults(rig):
    (sample,) = rig.sample(make_requests(0, lengths=(9,), group_size=1))
    ids = torch.tensor([sample.ids])
    stock = AutoModelForCausalLM.from_pretrained(rig.trainer.policy.module.name_or_path)
    assert stock(ids).logits[0, 8:-1].argmax(-1).tolist() == sample.completion


@on(*BACKENDS, "vllm-sleeps")
def test_after_each_update_a_long_warm_prefix_gives_the_new_logprobs(rig):
    requests = make_requests(lengths=(300,))
    for version in range(3):
        samples = rig.sample(requests)
        for sample in samples:
            assert (sample.policy_version, sample.sampler_logprobs) == (version, trainers(rig, sample))
        scores = rig.wait(gather(rig.engine.score(sample.prompt, sample.completion) for sample in samples))
        assert scores == [trainers(rig, sample) for sample in samples]
        rig.train(samples)
        assert samples[0].sampler_logprobs != trainers(rig, samples[0])
        rig.publish()


@on()
def test_a_publish_that_was_never_made_is_caught_before_training(rig):
    rig.train(rig.sample(make_requests()))
    with pytest.raises(UserError, match="missed a publish"):
        rig.train(rig.sample(make_requests()))
    assert rig.trainer.version == 1


@on("vllm", "vllm-lora")
@pytest.mark.parametrize("lr", [1e-3, 1e-5])
def test_a_load_that_the_server_skipped_is_caught(rig, monkeypatch, lr):
    real = VllmServer.control

    async def skipping(self, route, **body):
        if route not in ("/collective_rpc", "load_lora_adapter"):
            await real(self, route, **body)

    rig.train(rig.sample(make_requests()), lr)
    monkeypatch.setattr(VllmServer, "control", skipping)
    with pytest.raises(UserError, match="does not have the weights of policy version 1"):
        rig.publish()


@on("vllm", "vllm-lora")
def test_an_incomplete_publish_is_caught(rig):
    async def dropping_a_layer(folder, probe):
        logprobs = await rig.write(folder, probe)
        (file,) = folder.glob("*.safetensors")
        kept = {
            name: tensor.clone() for name, tensor in load_file(file).items() if "layers.1.mlp" not in name
        }
        save_file(kept, file, {"format": "pt"})
        return logprobs

    rig.train(rig.sample(make_requests()))
    with pytest.raises(UserError, match=r"does not have the weights|could not load"):
        rig.publish(dropping_a_layer)


@on("vllm")
def test_only_the_newest_publish_is_kept_and_requests_in_flight_see_one_version(rig, tmp_path):
    rig.train(rig.sample(make_requests()))

    async def overlapping():
        early = [asyncio.create_task(rig.engine.generate(r)) for r in make_requests(max_tokens=60)]
        await asyncio.sleep(0)
        await rig.engine.publish(1, rig.write)
        return await asyncio.gather(*early, rig.engine.generate(make_requests()[0]))

    assert [completion.policy_version for completion in rig.wait(overlapping())] == [0] * 12 + [1]
    assert [path.name for path in (tmp_path / "publish").iterdir()] == ["000001"]


@on("vllm")
def test_a_server_that_has_lost_our_weights_gets_them_again(rig, vllm_servers, vllm_model):
    rig.train(rig.sample(make_requests()))
    rig.publish()
    with httpx.Client(base_url=vllm_servers.full, trust_env=False) as server:
        server.post(
            "/collective_rpc", json={"method": "reload_weights", "kwargs": {"weights_path": str(vllm_model)}}
        )
        server.post("/update_weight_version", json={"new_version": "default"})
    for sample in rig.sample(make_requests()):
        assert sample.sampler_logprobs == trainers(rig, sample)


@on("vllm")
@pytest.mark.parametrize("route", ["/pause?mode=wait", "/sleep?level=1"])
def test_a_server_that_a_killed_run_left_paused_or_asleep_is_usable(rig, vllm_servers, route):
    httpx.post(vllm_servers.full + route, trust_env=False).raise_for_status()
    rig.wait(asyncio.wait_for(rig.engine.start(), 20))
    (sample,) = rig.sample(make_requests()[:1])
    assert sample.sampler_logprobs == trainers(rig, sample)
