"""wandb in its offline mode, and Prime's client against a server on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from tiny import use_reward, wait_for
from watching import NASTY, artifacts, confine_wandb, prime_platform, wandb_records, wandb_values

import skerry
from skerry.config.load import load_config
from skerry.config.members import member_config
from skerry.config.monitors import WandbConfig
from skerry.home import home_folder
from skerry.monitors import sender
from skerry.monitors.mlflow import MlflowMonitor
from skerry.monitors.prime import PrimeMonitor
from skerry.monitors.report import Report
from skerry.monitors.wandb import WandbMonitor
from skerry.store.run_store import RunStore

pytestmark = pytest.mark.usefixtures("project", "prefect")


def train(**overrides):
    return skerry.train("config.toml", {key.replace("__", "."): value for key, value in overrides.items()})


@pytest.fixture
def prime(monkeypatch):
    with prime_platform(monkeypatch) as platform:
        yield platform


@pytest.fixture
def offline_runs(monkeypatch, tmp_path, prime):
    """A run's folders, oldest first."""
    import wandb

    confine_wandb(monkeypatch, tmp_path, prime.url)
    yield lambda status: sorted((home_folder() / "wandb").glob(f"offline-run-*{status.id}*"))
    wandb.teardown()  # its helper process


def test_wandb_gets_every_step_its_samples_as_text_and_the_last_metrics(offline_runs, prime, capsys):
    Path("train.jsonl").write_text("\n".join(json.dumps({"prompt": f"{n} {NASTY}"}) for n in range(4)))
    before = RunStore(train(steps=1).run).config().canonical("drop")
    status = train(steps=3, wandb={"offline": True, "project": "mine", "samples": 5})
    assert RunStore(status.run).config().canonical("drop") == before

    (folder,) = offline_runs(status)
    records = wandb_records(folder)
    run = records["run"][0]
    assert (run.run_id, run.project, run.display_name) == (status.id, "mine", "tiny")
    assert wandb_values(run.config.update)["optimizer"]["lr"] == 0.01
    rows = {row["_step"]: row for row in (wandb_values(record.item) for record in records["history"])}
    assert [(step, rows[step]["reward"]) for step in (1, 2, 3)] == [(r.step, r.reward) for r in status.steps]
    assert [rows[e.step]["eval/letters/reward"] for e in status.evals] == [e.reward for e in status.evals]
    summary = wandb_values(item for record in records["summary"] for item in record.update)
    assert (summary["reward"], summary["eval/letters/reward"]) == (
        status.steps[-1].reward,
        status.evals[-1].reward,
    )
    assert records["exit"][0].exit_code == 0
    assert not records.keys() & {"output_raw", "output", "stats"}

    table = json.loads((folder / "files" / rows[2]["samples.path"]).read_text())
    stored = {(row["prompt"], row["completion"]) for row in RunStore(status.run).history.rollouts(2)}
    assert len(table["data"]) == 5 and {tuple(row[:2]) for row in table["data"]} <= stored
    assert not prime.keys and not re.search("wandb|W&B", capsys.readouterr().err)


def test_wandb_is_tried_again_after_it_failed_to_start(offline_runs, monkeypatch, tmp_path):
    store = RunStore(train(steps=1, wandb={"offline": True}).run)
    stored = store.config()
    online = stored.config.model_copy(update={"wandb": WandbConfig()})
    monkeypatch.setattr(store, "config", lambda: stored.model_copy(update={"config": online}))
    monkeypatch.setattr("skerry.monitors.wandb._INIT_SECONDS", 0.5)
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    sys.modules["wandb"].teardown()  # so that it reads its address again
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as unanswered:
        confine_wandb(monkeypatch, tmp_path, f"http://127.0.0.1:{listener.getsockname()[1]}")
        listener.settimeout(30)
        with WandbMonitor(store):
            requests = [unanswered.enter_context(listener.accept()[0]).recv(4) for _ in range(2)]
    assert requests == [b"POST", b"POST"]


def test_prime_gets_every_step_and_a_resumed_run_goes_on_in_the_same_remote_one(prime, prefect):
    train(steps=2, prime={"samples": 3})
    status = train(steps=4, prime={"samples": 3})
    (run,) = prime.runs
    assert (run["name"], run["team_id"], run["batch_size"]) == ("tiny", "our-team", 12)
    assert {row["run_id"] for row in prime.rows} == {"remote-1"}
    assert [row["metrics"]["step"] for row in prime.rows] == [0, 1, 2, 2, 2, 2, 3, 4, 4]
    kept = {row["metrics"]["step"]: row["metrics"] for row in prime.rows}  # the platform keeps one a step
    assert [kept[r.step]["reward"] for r in status.steps] == [r.reward for r in status.steps]
    assert [kept[e.step]["eval/letters/reward"] for e in status.evals] == [e.reward for e in status.evals]
    assert prime.endings == [("finalize", {"run_id": "remote-1", "exit_code": 0})] * 2

    traces = [e["traces"][0] for e in prime.episodes if e["run"]["work"] == {"type": "train", "step": 3}]
    sent = {(*(n["message"]["content"] for n in t["nodes"]), t["rewards"]["reward"]["score"]) for t in traces}
    stored = {(r["prompt"], r["completion"], r["reward"]) for r in RunStore(status.run).history.rollouts(3)}
    assert len(traces) == 3 and sent <= stored
    links = {artifact.key: artifact.data for artifact in artifacts(prefect, status)}
    assert f"{prime.url}/dashboard/training/remote-1" in links["prime"]
    assert prime.keys == {"Bearer planted-prime-key"}
    assert not any(b"planted" in file.read_bytes() for file in Path("runs").rglob("*") if file.is_file())


def test_the_summary_that_primes_client_gets_holds_the_last_metrics(prime):
    status = train(steps=2, prime={"samples": 0})
    with PrimeMonitor(RunStore(status.run)) as monitor:
        pass
    summary = monitor._run.summary  # which the client keeps to itself for a training run
    assert (summary["reward"], summary["eval/letters/reward"]) == (
        status.steps[-1].reward,
        status.evals[-1].reward,
    )


@pytest.mark.slow
def test_primes_samples_are_episodes_as_verifiers_reads_them(prime):
    from verifiers.v1.episode import WireEpisode

    status = train(steps=1, prime={"samples": 12})
    episodes = [WireEpisode.model_validate(e) for e in prime.episodes if e["run"]["work"]["type"] == "train"]
    found = [(e.traces[0].branches[0].messages[-1].content, e.traces[0].reward) for e in episodes]
    assert found == [(row["completion"], row["reward"]) for row in RunStore(status.run).history.rollouts(1)]


def test_what_prime_missed_is_sent_later_and_refused_samples_hold_up_no_metrics(prime, capsys):
    prime.failing = {"metrics": 401}
    assert train(prime={}).state == "finished"
    assert "Prime lacks some of this run" in capsys.readouterr().err
    prime.failing = {"traces": 401}
    status = train(prime={})
    assert len(prime.runs) == 1
    assert [row["metrics"].get("reward") for row in prime.rows[1:5]] == [r.reward for r in status.steps]
    assert capsys.readouterr().err.count("warning: Prime") == 1


def test_prime_gets_the_metrics_again_after_a_500_within_one_start(prime):
    prime.failing = {"metrics": 500}
    status = train(steps=2, prime={"samples": 0})
    before = prime.failures
    with PrimeMonitor(RunStore(status.run)):
        wait_for(lambda: prime.failures > before)
        prime.failing = {}
    assert [row["metrics"].get("reward") for row in prime.rows[1:3]] == [r.reward for r in status.steps]


def test_the_last_step_is_saved_before_any_monitor_is_waited_for(monkeypatch):
    use_reward(
        "def letters(completions, trainer_state):\n"
        "    return [None if trainer_state.global_step >= 2 else len(text) for text in completions]"
    )
    saved, close = [], sender.Sender.close

    def noting(self):
        saved.append(RunStore("runs/tiny").checkpoints.steps())
        close(self)

    monkeypatch.setattr(sender.Sender, "close", noting)
    with pytest.raises(skerry.UserError):
        train(steps=50)
    assert saved and all(saved)


@pytest.mark.slow
def test_with_every_tracker_hanging_the_command_trains_and_ends(prime, monkeypatch, tmp_path):
    use_reward(
        "import os, time\n"
        "def letters(completions, trainer_state):\n"
        "    while trainer_state.global_step == 2 and not os.path.exists('go'): time.sleep(0.05)\n"
        "    return list(map(len, completions))"
    )
    prime.failing = dict.fromkeys(["metrics", "finalize", "status"])
    script = (
        "import skerry, skerry.monitors.sender as sender, skerry.monitors.wandb as wandb\n"
        "sender._PATIENCE_SECONDS, wandb._INIT_SECONDS = 1, 5\n"
        "settings = {'wandb': {}, 'prime': {}, 'envs.0.rewards.0.timeout_seconds': 300}\n"
        "assert skerry.train('config.toml', settings).state == 'finished'"
    )
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        mlflow_url, wandb_url = (f"http://127.0.0.1:{listener.getsockname()[1]}" for listener in listeners)
        confine_wandb(monkeypatch, tmp_path, wandb_url)
        environment = os.environ | {"MLFLOW_TRACKING_URI": mlflow_url, "WANDB_API_KEY": "5ec2e7" * 6 + "0000"}
        training = subprocess.Popen([sys.executable, "-c", script], env=environment, stderr=subprocess.PIPE)
        stack.callback(training.kill)
        for listener in listeners:
            listener.settimeout(120)
            stack.enter_context(listener.accept()[0])
        wait_for(lambda: prime.failures)
        Path("go").touch()
        errors = training.communicate(timeout=60)[1].decode()
    assert training.returncode == 0, errors
    assert all(f"{name} lacks some of this run" in errors for name in ("MLflow", "W&B", "Prime"))
    assert "Traceback" not in errors and "5ec2e7" not in errors
    assert not (tmp_path / "netrc").exists()


@pytest.mark.parametrize(
    ("table", "missing", "message"),
    [
        ("wandb", "wandb", r"pip install 'skerry\[wandb\]'"),
        ("prime", "prime_runs", r"pip install 'skerry\[prime\]'"),
        ("wandb", "WANDB_API_KEY", "WANDB_API_KEY, or wandb.offline"),
        ("prime", "PRIME_API_KEY", "PRIME_API_KEY"),
        ("prime", "PRIME_TEAM_ID", "PRIME_TEAM_ID, or prime.team_id"),
    ],
)
def test_a_missing_extra_or_key_is_named_before_anything_is_written(
    table, missing, message, monkeypatch, prime
):
    confine_wandb(monkeypatch, Path.cwd(), prime.url)
    if missing.isupper():
        monkeypatch.delenv(missing, raising=False)
    else:
        monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(skerry.UserError, match=message):
        train(**{table: {}})
    assert not Path("runs").exists()


def test_no_text_of_a_private_island_reaches_a_monitor(offline_runs, prime, mlflow, mlflow_run):
    Path("train.jsonl").write_text("\n".join(json.dumps({"prompt": f"Hushed {n}"}) for n in range(4)))
    settings = {
        "envs.0.system_prompt": "Hushed orders",
        "islands.members": ["east", {"name": "west", "store": "Hushed-store"}],
        "wandb.offline": True,
        "prime": {},
    }
    east, west = (member_config(load_config("config.toml", settings), name) for name in ("east", "west"))
    assert [(c.is_private, c.mlflow.samples, c.wandb.samples, c.prime.samples) for c in (east, west)] == [
        (False, 16, 16, 16),
        (True, 0, 0, 0),
    ]
    # A lone run's store, with the island's config in it, spares the test a syncer.
    status = train(
        steps=1, envs__0__system_prompt="Hushed orders", store="Hushed-store", mlflow__enabled=False
    )
    store = RunStore(status.run)
    with store.writing():
        resolved = store.config()
        store.write_config(
            resolved.model_copy(update={"config": west.model_copy(update={"envs": resolved.config.envs})})
        )
    with MlflowMonitor(store), WandbMonitor(store), PrimeMonitor(store):
        pass

    run, (folder,) = mlflow_run(status), offline_runs(status)
    assert run.data.metrics["reward"] == prime.rows[1]["metrics"]["reward"] == status.steps[0].reward
    assert (run.data.params["optimizer.lr"], run.data.params["envs.0.name"]) == ("0.01", "letters")
    assert not mlflow.list_artifacts(run.info.run_id)
    uploads = [file.read_bytes() for file in [*folder.glob("*.wandb"), *folder.glob("files/**/*.*")]]
    page = Report(store, store.config().config).page("finished", {})
    assert "Hushed" not in str([run.data.to_dictionary(), vars(prime), uploads, page])
