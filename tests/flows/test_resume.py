import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import pytest
from prefect import task_engine
from tiny import REWARDS, cli, marked_processes, save_model, use_reward, wait_for

import skerry
from skerry.run.run import Run
from skerry.store.run_store import RunStore
from skerry.store.status import read_status

pytestmark = pytest.mark.usefixtures("project", "prefect")

# The real command, which signals itself just before its nth call of a function.
SIGNAL_AT = """
import os, pkgutil, sys, threading
from skerry.cli.main import main
from skerry.hosts.host import Host

told, interrupt = threading.Event(), Host.interrupt
Host.interrupt = lambda host: (interrupt(host), told.set())

number, place, nth = int(sys.argv.pop(1)), sys.argv.pop(1), int(sys.argv.pop(1))
owner, name = pkgutil.resolve_name(place.rpartition(".")[0]), place.rpartition(".")[2]
real, calls = getattr(owner, name), []

def signalling(*args, **kwargs):
    calls.append(None)
    if len(calls) == nth:
        os.kill(os.getpid(), number)
        told.wait(10)  # until the main thread has acted on it
    return real(*args, **kwargs)

setattr(owner, name, signalling)
main()
"""
SETTINGS = ["steps=6", "checkpoint.every_steps=2", "checkpoint.keep=1"]


def train(*overrides, fork=None):
    return skerry.train("config.toml", overrides, fork=fork)


def interrupted(number, place, nth, settings=SETTINGS, **environment):
    marker = uuid4().hex
    command = [
        sys.executable,
        "-P",
        "-c",
        SIGNAL_AT,
        str(int(number)),
        place,
        str(nth),
        "train",
        "config.toml",
    ]
    command += [f"--set={setting}" for setting in settings]
    environment = {k: v for k, v in (os.environ | {"TEST_MARKER": marker} | environment).items() if v}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    wait_for(lambda: not marked_processes(marker), 10)
    assert "Traceback" not in result.stderr
    return result.returncode, read_status(RunStore("runs/tiny"))


def all_rollouts(status):
    return [RunStore(status.run).history.rollouts(record.step) for record in status.steps]


def test_stopping_after_each_step_of_two_epochs_changes_no_task_and_no_weight(capsys):
    unbroken = train("name=unbroken", "steps=5")
    for steps in range(1, 6):
        status = train(f"steps={steps}")
    assert status.weights_sha256 == unbroken.weights_sha256
    assert all_rollouts(status) == all_rollouts(unbroken)
    prompts = [row["prompt"] for rows in all_rollouts(status) for row in rows[::4]]
    assert sorted(prompts[:14]) == sorted([f"Say {n}" for n in range(7)] * 2)
    assert train("steps=5") == status
    assert "has already finished its 5 steps" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "nth", "saved"),
    [
        ("skerry.inference.tuned.draw_tokens", 9, []),
        ("skerry.inference.tuned.draw_tokens", 21, [2]),
        ("skerry.trainer.optimizer:Optimizer._round_into_model", 4, [2]),
        ("skerry.trainer.optimizer.save_file", 4, [2]),
        ("skerry.model.policy:Policy.save", 1, [6]),
    ],
    ids=["before any checkpoint", "sampling", "update", "save", "export"],
)
def test_after_kill_9_the_same_command_gives_an_unbroken_runs_weights(
    place, nth, saved, prefect, mlflow, mlflow_run
):
    unbroken = train("name=unbroken", *SETTINGS)  # which also caches the first evaluation
    code, killed = interrupted(signal.SIGKILL, place, nth)
    assert (code, killed.state, killed.checkpoints) == (-signal.SIGKILL, "stopped", saved)
    dead_flow_run = RunStore(killed.run).last_attempt().flow_run_id
    status = train(*SETTINGS)
    assert (status.id, status.state, status.weights_sha256) == (
        killed.id,
        "finished",
        unbroken.weights_sha256,
    )
    assert (all_rollouts(status), status.evals) == (all_rollouts(unbroken), unbroken.evals)
    assert [record.step for record in status.steps] == [1, 2, 3, 4, 5, 6]
    curve = mlflow.get_metric_history(mlflow_run(status).info.run_id, "reward")
    assert sorted((m.step, m.value) for m in curve) == [(r.step, r.reward) for r in unbroken.steps]
    assert prefect.read_flow_run(dead_flow_run).state.is_crashed()
    assert sorted(path.name for path in Path(status.run, "checkpoints").iterdir()) == ["000006"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "place", "nth", "step"),
    [
        (signal.SIGTERM, "skerry.trainer.optimizer:Optimizer.step", 3, 3),
        (signal.SIGINT, "skerry.model.logprobs.predicting_states", 4, 3),
        (signal.SIGKILL, "skerry.trainer.optimizer:Optimizer.step", 3, 2),
    ],
)
def test_a_signal_saves_the_last_whole_step_and_takes_the_embedded_server_along(number, place, nth, step):
    code, stopped = interrupted(number, place, nth, PREFECT_API_URL="")
    assert code == (-number if number == signal.SIGKILL else 128 + number)
    assert (stopped.state, stopped.step, stopped.checkpoints) == ("stopped", step, [step])
    assert train(*SETTINGS).weights_sha256 == train("name=unbroken", *SETTINGS).weights_sha256


def test_a_signal_while_prefect_sets_a_task_up_stops_the_run_and_does_not_fail_it(monkeypatch):
    create = task_engine._create_task_run_locally

    def interrupted(task, **keywords):
        if task.name == "publish_weights":
            raise KeyboardInterrupt
        return create(task, **keywords)

    monkeypatch.setattr(task_engine, "_create_task_run_locally", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train("mlflow.enabled=false")
    status = read_status(RunStore("runs/tiny"))
    assert (status.state, status.error, status.checkpoints) == ("stopped", None, [1])


@pytest.mark.slow
def test_two_runs_start_at_once_in_a_new_home_and_a_second_writer_is_refused(project, monkeypatch):
    monkeypatch.delenv("PREFECT_API_URL")
    monkeypatch.setenv("SKERRY_HOME", str(project / "home"))
    use_reward("import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)\n" + REWARDS)
    command = [sys.executable, "-P", "-m", "skerry", "train", "config.toml"]
    runs = [subprocess.Popen([*command, "--set", f"name={name}"], stderr=subprocess.PIPE) for name in "ab"]
    try:
        wait_for(lambda: all(Path(f"runs/{name}/attempts").exists() for name in "ab"), 200)
        assert read_status(RunStore("runs/a")).state == "running"
        second = cli("train", "config.toml", "--set", "name=a")
        assert second.returncode == 2 and "already running" in second.stderr
    finally:
        Path("go").touch()
        errors = [run.communicate(timeout=200)[1] for run in runs]
    assert [run.returncode for run in runs] == [0, 0], errors
    assert not any(b"MLflow" in error for error in errors)


def test_a_changed_setting_is_refused_with_the_way_on_and_nothing_is_lost():
    before = train("steps=2")
    use_reward(REWARDS + "\nBONUS = 1")
    with pytest.raises(skerry.UserError) as caught:
        train("optimizer.lr=0.5")
    assert all(
        part in str(caught.value) for part in ["optimizer.lr: 0.01 -> 0.5", "rewards.0.function", "--from"]
    )
    assert read_status(RunStore(before.run)) == before


def test_a_fork_takes_weights_optimizer_and_cursors():
    source = train("checkpoint.every_steps=2")
    same = train("name=same", fork="runs/tiny@2")
    assert (same.weights_sha256, [record.step for record in same.steps]) == (source.weights_sha256, [3, 4])
    assert (
        train("name=changed", "optimizer.lr=1e-3", fork="runs/tiny@2").weights_sha256 != source.weights_sha256
    )
    assert train("name=same", "steps=5", fork="runs/tiny@2").id == same.id
    for overrides, fork, message in [
        (["name=new"], "runs/tiny@3", r"the steps kept are \[2, 4\]"),
        (["name=new"], "runs/tiny", "steps must be above"),
        (["name=new"], "runs/nowhere", "there is no run"),
        (["name=same", "steps=9"], "runs/tiny@4", "has already trained"),
    ]:
        with pytest.raises(skerry.UserError, match=message):
            train(*overrides, fork=fork)


def test_the_best_checkpoint_is_kept_beside_the_newest():
    use_reward(
        "def letters(completions, trainer_state):\n"
        "    return [len(c) + 100 * (trainer_state.global_step == 2) for c in completions]"
    )
    assert train("steps=5", "eval.every_steps=1", "checkpoint.keep=1").checkpoints == [2, 5]


def test_a_run_whose_checkpoints_were_deleted_keeps_its_model():
    status = train("steps=1")
    shutil.rmtree("runs/tiny/checkpoints")
    for overrides in (["steps=1"], ["seed=1"]):
        with pytest.raises(skerry.UserError, match="its checkpoints are gone"):
            train(*overrides)
    after = read_status(RunStore(status.run))
    assert (after.model_uri, after.steps) == (status.model_uri, status.steps)


def test_a_finished_run_whose_last_checkpoint_is_damaged_goes_on_from_the_one_before(root, capsys):
    settings = [f"store={root}", "checkpoint.every_steps=2", "mlflow.enabled=false"]
    unbroken = train(*settings)
    episodes, store = all_rollouts(unbroken), RunStore(unbroken.run)
    file = store.checkpoints.folder(4) / "optimizer.safetensors"
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "export", lambda _: 1 / 0)
        train(*settings)
    output = capsys.readouterr()
    assert f"{file.parent} is damaged: {file.name}" in output.err and "after step 2" in output.out
    assert store.has_model() and not store.model_uri(4)  # which came from the weights that were voided
    status = train(*settings)
    assert (status.weights_sha256, status.model_uri) == (unbroken.weights_sha256, unbroken.model_uri)
    assert (all_rollouts(status), status.evals) == (episodes, unbroken.evals)
    assert store.checkpoints.verified(4).step == 4


def test_a_fork_that_was_broken_off_does_not_keep_its_earlier_origins_weights(monkeypatch):
    source = train("checkpoint.every_steps=2", "steps=4")
    with monkeypatch.context() as patch:
        patch.setattr(Run, "begin_step", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train("name=fork", "steps=5", fork="runs/tiny@2")
        patch.setattr(RunStore, "remove_weights", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train("name=fork", "steps=5", fork="runs/tiny@4")
    assert [record.step for record in train("name=fork", "steps=5", fork=f"{source.run}@4").steps] == [5]


def test_evaluations_on_other_tasks_are_not_compared():
    use_reward("letters = lambda completions, answer: [len(c) + 9 * int(answer[0]) for c in completions]")
    train("steps=1")
    assert train("steps=3", "envs.0.eval_data=train.jsonl", "checkpoint.keep=1").checkpoints == [3]


@pytest.mark.parametrize(
    "overrides",
    [
        ["lora.rank=4", "optimizer.warmup_steps=3", "loss.kl_beta=0.1"],
        ["envs.0.difficulty_pool=true", "refill=true", "sampling.top_k=9", "loss.kl_beta=0.1"],
        ["envs.0.algorithm={type = 'opd', teacher = {model = 'teacher'}}"],
        ["envs.0.algorithm.type=sft", "sampling.source.model=teacher"],
    ],
    ids=["lora", "pool", "opd", "sft"],
)
def test_resuming_is_exact_with_other_settings_too(project, overrides):
    save_model(project / "teacher", seed=1)
    train("steps=2", *overrides)
    assert train(*overrides).weights_sha256 == train("name=unbroken", *overrides).weights_sha256


@pytest.mark.slow
def test_a_kill_with_rollouts_in_flight_loses_and_repeats_no_task():
    settings = [*SETTINGS, "max_policy_age=2", "optimizer.lr=1e-3"]
    _, killed = interrupted(signal.SIGKILL, "skerry.trainer.optimizer:Optimizer.step", 4, settings)
    saved = json.loads(Path(killed.run, "checkpoints/000002/progress.json").read_text())
    assert [draw["number"] for draw in saved["ahead"]] == list(range(6, 12))
    rows = [row for rows in all_rollouts(train(*settings)) for row in rows[::4]]
    assert [row["draw"] for row in rows] == list(range(18))
    on_policy = [row for rows in all_rollouts(train("name=plain", *SETTINGS)) for row in rows[::4]]
    assert [row["prompt"] for row in rows] == [row["prompt"] for row in on_policy]
