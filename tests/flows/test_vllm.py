"""Whole runs against real vLLM."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from uuid import uuid4

import psutil
import pytest
import torch
from tiny import marked_processes, wait_for

import skerry
from skerry.config.inference import VllmConfig
from skerry.config.load import load_config
from skerry.hosts.sizing import plan_serving
from skerry.inference.vllm_process import serve_arguments
from skerry.inference.vllm_server import VllmServer
from skerry.run.plan import Plan
from skerry.store.run_store import RunStore

pytestmark = pytest.mark.usefixtures("project", "prefect")


def test_a_server_at_a_url_trains_with_overlap_and_resumes(vllm_servers, vllm_model):
    inference = {"type": "vllm", "urls": [f"{vllm_servers.full}/v1"], "publish_folder": "shared"}
    settings = {
        "model": vllm_model,
        "inference": inference,
        "max_policy_age": 1,
        "groups_per_step": 8,
        "optimizer.lr": 3e-3,
    }
    skerry.train("config.toml", settings | {"steps": 3})
    status = skerry.train("config.toml", settings | {"steps": 25})
    assert status.steps[-1].reward > status.steps[0].reward + 0.3
    assert max(record.metrics.get("policy_age", 0) for record in status.steps) == 1
    assert not list(Path("shared").iterdir())


def test_sft_and_opd_from_a_frozen_vllm(vllm_servers, vllm_model):
    frozen = {"model": str(vllm_model), "base_url": f"{vllm_servers.frozen}/v1", "outage_seconds": 5}
    common = {
        "model": vllm_model,
        "inference": {"type": "vllm", "urls": [vllm_servers.full]},
        "optimizer.lr": 1e-3,
    }
    sft = skerry.train(
        "config.toml", common | {"name": "sft", "envs.0.algorithm.type": "sft", "sampling.source": frozen}
    )
    opd = skerry.train("config.toml", common | {"envs.0.algorithm": {"type": "opd", "teacher": frozen}})
    assert [record.policy_version for record in sft.steps] == [1, 2, 3, 4]
    assert abs(opd.steps[0].metrics["ref_kl"]) < 1e-4  # the student starts as the teacher


def test_a_server_of_another_model_is_refused(vllm_servers):
    with pytest.raises(skerry.UserError, match=f"vLLM at {vllm_servers.full} serves"):
        skerry.train("config.toml", {"inference": {"type": "vllm", "urls": [vllm_servers.full]}})


def test_a_child_vllm_that_is_killed_or_frozen_in_mid_step_is_restarted(
    vllm_executable, vllm_model, monkeypatch
):
    real, harms, before = (
        VllmServer.generate,
        {1: signal.SIGKILL, 2: signal.SIGSTOP},
        psutil.Process().children(),
    )

    async def generate(self, request, published):
        completion = await real(self, request, published)
        if number := harms.pop(published.version, None):
            for process in set(psutil.Process().children()) - set(before):
                if "serve" in process.cmdline():
                    process.send_signal(number)
        return completion

    monkeypatch.setattr(VllmServer, "generate", generate)
    inference = {"type": "vllm", "executable": vllm_executable, "timeout_seconds": 15, "max_concurrent": 4}
    settings = {"model": vllm_model, "inference": inference, "lora.rank": 40, "sampling.temperature": 0.7}
    status = skerry.train("config.toml", settings)
    assert (status.state, harms) == ("finished", {})
    assert all(record.mismatch_kl < 1e-5 for record in status.steps)
    assert [len(RunStore(status.run).history.rollouts(step)) for step in range(1, 5)] == [12] * 4
    assert Path(status.run, "vllm.log").read_text().count("Application startup complete") == 3
    assert psutil.Process().children() == before and not Path(status.run, "publish").exists()


def test_a_child_vllm_takes_a_large_batch_and_dies_with_a_killed_run(vllm_executable, vllm_model):
    Path("train.jsonl").write_text("\n".join(json.dumps({"prompt": f"{n} " * 110}) for n in range(40)))
    marker = uuid4().hex
    settings = [
        f"model={vllm_model}",
        "inference.type=vllm",
        f"inference.executable={vllm_executable}",
        "steps=999",
        "groups_per_step=32",
    ]
    command = [
        sys.executable,
        "-P",
        "-m",
        "skerry",
        "train",
        "config.toml",
        *(f"--set={s}" for s in settings),
    ]
    with subprocess.Popen(command, env=os.environ | {"TEST_MARKER": marker, "SPT_NOENV": "1"}) as run:
        try:
            wait_for(lambda: run.poll() is not None or Path("runs/tiny/steps/000001.json").exists(), 300)
            assert any("EngineCore" in " ".join(p.cmdline()) for p in marked_processes(marker))
            assert Path("runs/tiny/vllm.log").read_text().count("Application startup complete") == 1
        finally:
            run.kill()
    wait_for(lambda: not marked_processes(marker), 10)


@pytest.mark.parametrize(
    ("gpus", "age", "expected"),
    [(1, 0, (("0",), True)), (1, 1, (("0",), False)), (3, 0, (("1",), False))],
)
def test_vllms_arguments_follow_from_the_config(monkeypatch, gpus, age, expected):
    config = load_config("config.toml", {"lora.rank": 40, "sampling.top_k": 50, "max_policy_age": age})
    plan, settings = Plan(config), VllmConfig(args=["--seed=1"])
    plan.device, plan.dtype = torch.device("cuda"), torch.bfloat16
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: type("Gpu", (), {"total_memory": 20e9})
    )
    serving = plan_serving(plan, settings)
    assert (serving.gpus, serving.sleeps) == expected
    assert serving.gpu_share == 0.9 if gpus > 1 else 0.5 < serving.gpu_share < 0.8
    arguments = serve_arguments(settings, replace(serving, gpu_share=0.5))
    wanted = {
        "--max-lora-rank=64",
        "--max-logprobs=50",
        "--max-model-len=128",
        "--dtype=bfloat16",
        "--seed=1",
    }
    assert wanted | {"--gpu-memory-utilization=0.50"} <= set(arguments)
    assert ("--enable-sleep-mode" in arguments) == serving.sleeps
