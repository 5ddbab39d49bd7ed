"""Islands as real processes, with a tiny model."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

import psutil
import pytest
import torch
from safetensors.torch import load_file
from tiny import REWARDS, cli, marked_processes, use_reward, wait_for
from transformers import AutoModelForCausalLM

import skerry
from skerry.config.load import load_config
from skerry.config.members import member_config
from skerry.run.evaluate import evaluate_config, with_model
from skerry.store.islands_status import read_islands_status
from skerry.store.islands_store import IslandsStore
from skerry.store.run_store import RunStore
from skerry.store.status import read_status

pytestmark = pytest.mark.usefixtures("prefect")

SECOND_ENV = """
[[envs]]
name = "secrets"
data = "secrets.jsonl"
eval_data = "secrets.jsonl"
system_prompt = "Confidential orders"
rewards = ["rewards.py:letters"]

[islands]
sync_every = 2
members = [
    { name = "east", envs = ["letters"], store = "east-site" },
    { name = "west", envs = ["secrets"], store = "west-site" },
]
"""
SLOW_REWARDS = "import time\n" + REWARDS.replace("    return", "    time.sleep(0.15)\n    return")


@pytest.fixture(autouse=True)
def two_tasks(project, monkeypatch):
    Path("secrets.jsonl").write_text("".join(f'{{"prompt": "Whisper {n}"}}\n' for n in range(5)))
    Path("config.toml").write_text(Path("config.toml").read_text() + SECOND_ENV)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def start():
    """Starts `skerry islands` with a marker on its processes."""
    with ExitStack() as stack:

        def run(*arguments):
            command = [sys.executable, "-P", "-m", "skerry", "islands", "config.toml", *arguments]
            process = stack.enter_context(
                subprocess.Popen(command, env=os.environ | {"TEST_MARKER": (marker := uuid4().hex)})
            )
            stack.callback(process.kill)
            process.marker = marker
            return process

        yield run


def own(name, run="tiny"):
    return RunStore(f"{name}-site/{run}/islands/{name}")


def weights(folder):
    return dict(AutoModelForCausalLM.from_pretrained(folder).named_parameters())


@pytest.mark.slow
def test_strict_islands_make_the_mean_of_their_own_runs_and_share_no_text(mlflow, mlflow_run):
    status = skerry.islands("config.toml", ["steps=2"])
    alone = []
    for name in ("east", "west"):
        values = member_config(load_config("config.toml", ["steps=2"]), name).model_dump(
            exclude={"island", "islands"}
        )
        alone.append(weights(skerry.train(values, {"store": "alone"}).model_uri))
    merged, east, west = (
        weights(uri) for uri in (status.model_uri, own("east").model_uri(2), own("west").model_uri(2))
    )
    for name, tensor in merged.items():
        assert torch.equal(tensor, east[name]) and torch.equal(tensor, west[name])
        assert torch.allclose(tensor, (alone[0][name] + alone[1][name]) / 2, atol=1e-6)
        assert not torch.allclose(tensor, alone[0][name], atol=1e-3)

    status = skerry.islands("config.toml", ["steps=5"])
    assert (status.state, status.step, [r.steps["west"] for r in status.rounds]) == ("finished", 5, [2, 4, 5])
    own_statuses = [read_status(own(name)) for name in ("east", "west")]
    assert own_statuses[0].weights_sha256 == own_statuses[1].weights_sha256
    for island, found in zip(status.islands, own_statuses, strict=True):
        assert [r.reward for r in island.steps] == [r.reward for r in found.steps]
    scores = evaluate_config(with_model(load_config("config.toml"), status.run))
    assert [(e.island, e.round, e.reward) for e in status.evals[-2:]] == [
        (name, 3, record.reward) for name, (record, _) in zip(("east", "west"), scores, strict=True)
    ]

    texts = {"Say 1", "Whisper", "Confidential"}
    texts |= {row["completion"] for name in ("east", "west") for row in own(name).history.rollouts(5)}
    texts = {text for text in texts if len(text.encode()) > 5}
    files = [file for file in Path("runs").rglob("*") if file.is_file()]
    assert {file.suffix for file in files} == {".json", ".safetensors", ".lock", ".jinja"} and len(texts) > 10
    assert not any(text.encode() in file.read_bytes() for file in files for text in texts)

    parent = mlflow_run(status)
    for found in own_statuses:
        assert (child := mlflow_run(found)).data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert not mlflow.list_artifacts(child.info.run_id)

    def curve(key):
        return sorted((m.step, m.value) for m in mlflow.get_metric_history(parent.info.run_id, key))

    assert curve("islands/west/reward") == [(r.step, r.reward) for r in own_statuses[1].steps]
    assert curve("islands/east/pushed_bytes") == [(r.round, r.pushed_bytes["east"]) for r in status.rounds]
    assert curve("islands/east/wait_seconds") == [(r.round, r.waits["east"]) for r in status.rounds]
    assert curve("eval/west/secrets/reward") == [
        (e.round, e.reward) for e in status.evals if e.island == "west"
    ]

    assert json.loads(cli("status", status.run, "--json").stdout) == status.model_dump(mode="json")
    assert "round 3: east at step 5" in cli("status", status.run).stdout
    assert (result := cli("audit", status.run)).returncode == 0 and "recomputed: 2, 3" in result.stdout
    file = next(Path(status.run, "pushes").glob("000004-*-west/*"))
    file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1]))
    assert (result := cli("audit", status.run)).returncode == 1 and "Round 2 is wrong" in result.stdout
    with pytest.raises(skerry.UserError, match=r"trained with other settings \(islands.sync_every: 2 -> 3\)"):
        skerry.islands("config.toml", ["islands.sync_every=3"])


@pytest.mark.slow
def test_killing_islands_and_the_syncer_changes_no_weight(start):
    settings = ["steps=16", "optimizer.lr=1e-3", "islands.wire=compressed", "islands.outer.momentum=0.5"]
    settings += ["envs.0.algorithm.type=sao", "envs.1.algorithm.type=sao", "islands.checkpoint_rounds=2"]
    use_reward(SLOW_REWARDS)
    expected = skerry.islands("config.toml", [*settings, "name=whole"])
    store, options = IslandsStore("runs/tiny"), [f"--set={setting}" for setting in settings]
    assert {part.role for part in IslandsStore(expected.run).info().parts} == {"actor", "critic"}

    def island_process(name):
        flow_run = own(name).last_attempt().flow_run_id
        return next(p for p in marked_processes(syncer.marker) if flow_run in p.cmdline())

    syncer = start(*options)
    wait_for(lambda: len(store.round_numbers()) > 3, 200, 0.01)
    island_process("east").kill()
    wait_for(lambda: any(id.endswith("west") for id in store.inbox()), 200, 0.01)
    island_process("west").send_signal(signal.SIGTERM)  # which saves in the middle of the round
    wait_for(lambda: len(store.round_numbers()) > 5 and store.inbox(), 200, 0.01)
    syncer.kill()
    wait_for(lambda: not marked_processes(syncer.marker), 10)
    assert read_islands_status(store).state == "stopped"

    status = skerry.islands("config.toml", settings)
    assert status.weights_sha256 == expected.weights_sha256 and status.round == 8
    assert [(r.step, r.reward) for r in status.steps] == [(r.step, r.reward) for r in expected.steps]
    for name in ("east", "west"):
        assert own(name).last_attempt().number == 3
        assert read_status(own(name)).weights_sha256 == read_status(own(name, "whole")).weights_sha256


@pytest.mark.slow
def test_in_decoupled_mode_one_island_leaves_and_another_joins(start):
    use_reward(SLOW_REWARDS)
    common = [
        "islands.mode=decoupled",
        "islands.grace_seconds=0",
        "lora.rank=2",
        "optimizer.lr=1e-4",
        "steps=4",
    ]
    common += ["max_policy_age=1"]
    options = [f"--set={setting}" for setting in [*common, "islands.members.west.by_hand=true"]]
    syncer, store = start(*options), IslandsStore("runs/tiny")
    west = start(*options, "--island=west", "--set=steps=9999")
    wait_for(
        lambda: (east := store.member("east")) and east.state == "finished" and store.member("west"), 200
    )

    north = [*common, "islands.members=[{name = 'north', store = 'north-site'}]", "trainer.devices=2"]
    north = start(*(f"--set={setting}" for setting in north), "--island=north")
    wait_for(lambda: (member := store.member("north")) and member.evals, 200)
    west.send_signal(signal.SIGINT)
    assert [process.wait(200) for process in (west, north, syncer)] == [130, 0, 0]

    status = read_islands_status(store)
    assert [(i.name, i.state) for i in status.islands] == [
        ("east", "finished"),
        ("west", "stopped"),
        ("north", "finished"),
    ]
    assert [len(island.steps) for island in status.islands[::2]] == [4, 4]
    assert next(e for e in status.evals if e.island == "north").round > 4
    ((record, _), _) = evaluate_config(with_model(load_config("config.toml"), status.run))
    last = [e for e in status.evals if e.island == "east"][-1]
    assert (last.round, last.reward) == (status.round, record.reward)
    ours, theirs = (
        load_file(f"{uri}/adapter_model.safetensors") for uri in (status.model_uri, own("east").model_uri(4))
    )
    assert all(torch.equal(ours[name], theirs[name]) for name in ours) and any(
        t.any() for n, t in ours.items() if "_B" in n
    )
    assert cli("export", status.run, "--output", "merged").stdout.startswith(f"Round {status.round}: ")
    assert Path("merged/model.safetensors").exists()


def test_a_dense_island_on_vllm_samples_from_each_rounds_weights(vllm_executable, vllm_model):
    vllm = f"islands.members.east.inference={{type = 'vllm', executable = '{vllm_executable}'}}"
    settings = [f"model={vllm_model}", "islands={mode = 'dense', sync_every = 1, wire = 'bfloat16'}", vllm]
    assert skerry.islands("config.toml", settings).round == 4
    east, west = (read_status(own(name)) for name in ("east", "west"))
    assert east.weights_sha256 == west.weights_sha256
    assert [(r.policy_version, r.mismatch_kl < 1e-6) for r in east.steps] == [(n, True) for n in (1, 2, 3, 4)]


@pytest.mark.slow
def test_an_island_that_fails_ends_a_strict_run_and_its_error_stays_at_its_site(caplog, capsys):
    Path("secrets.jsonl").write_text('{"Whisper": 1}')
    with pytest.raises(skerry.UserError, match="island 'west' has failed"):
        skerry.islands("config.toml")
    assert "Whisper" in capsys.readouterr().err
    status = read_islands_status(IslandsStore("runs/tiny"))
    assert status.state == "failed" and "Whisper" not in status.model_dump_json()
    assert not any("skerry.flows.subflow" in child.cmdline() for child in psutil.Process().children())
