import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import httpx
import pytest
from tiny import cli, marked_processes, use_reward, wait_for

pytestmark = pytest.mark.usefixtures("project")


def test_a_users_own_csv_and_reward_from_check_to_eval(skerry, prefect):
    Path("my tasks.csv").write_text(
        'Prompt;Code\n"a; b";007\nc, d;010\n', encoding="utf-8-sig", newline="\r\n"
    )
    use_reward(
        "def letters(completions, code):\n"
        "    print('chatter')\n"
        "    assert set(code) <= {'007', '010'}\n"
        "    return list(map(len, completions))"
    )
    config = ["config.toml", "--set", "envs.0.data=my tasks.csv", "--set", "envs.0.eval_data=my tasks.csv"]
    report = json.loads(skerry("check", *config, "--json")[1])
    assert re.fullmatch("[0-9a-f]{64}", report["spec_sha256"])
    assert [(e["name"], e["train_rows"], e["eval_rows"], e["overlap"]) for e in report["envs"]] == [
        ("letters", 2, 2, 2)
    ]
    assert "| <s>user: a; b<|end|>assistant:" in skerry("check", *config)[1]

    code, output, _ = skerry("train", *config)
    assert code == 0
    assert re.search(r"^step 4/4  reward \d\.\d+  \d+ tokens/s  0:00:00 left$", output, re.MULTILINE)
    status = json.loads(skerry("status", "runs/tiny", "--json")[1])
    assert (status["state"], status["step"]) == ("finished", 4)
    assert f"Model: {status['model_uri']}" in output
    assert {"step", "reward", "seconds", "completion_tokens", "mismatch_kl"} <= set(status["steps"][0])
    assert "finished at step 4 of 4" in skerry("status", "runs/tiny")[1]
    groups = json.loads(skerry("status", "runs/tiny", "--step", "2", "--json")[1])["groups"]
    assert [len(group["episodes"]) for group in groups] == [4, 4, 4]
    for episodes in (group["episodes"] for group in groups):
        rewards = [len(episode["completion"]) for episode in episodes]
        assert [episode["reward"] for episode in episodes] == rewards
        assert [episode["advantage"] for episode in episodes] == [r - sum(rewards) / 4 for r in rewards]

    for record, model in zip(status["evals"], [[], ["--model", "runs/tiny"]], strict=True):
        (found,) = json.loads(skerry("eval", *config, *model, "--json")[1])["evals"]
        assert (found["env"], found["reward"]) == (record["env"], record["reward"])
    assert skerry("eval", *config, "--limit", "1")[1].count("completion:") == 1


@pytest.mark.parametrize("command", ["train", "check"])
@pytest.mark.parametrize(
    ("file", "content", "override", "message"),
    [
        (None, None, "optimiser.lr=1", "unknown key 'optimiser'. Did you mean 'optimizer'?"),
        (None, None, "envs.0.prompt_column=question", "no column 'question'"),
        ("train.jsonl", '{"prompt": "a"}\n{"prompt": b}', "seed=0", "train.jsonl line 2 is not valid JSON"),
        (None, None, "model=./no/such/model", "model './no/such/model' is not a folder"),
        (None, None, "model=.", "has no config.json"),
        (None, None, "envs.0.rewards=['similar']", "'similar' is not a built-in reward"),
        (None, None, "sampling.max_tokens=512", "leaves no room for a prompt"),
        (None, None, "envs.0.renderer_config.chat_template=chat.jinja", "the text of a Jinja template"),
        (None, None, "trainer.device=cuda", "torch sees 0 GPUs"),
        (
            "rewards.py",
            "def letters(completions):\n    raise ValueError('boom \\x1b[2J')",
            "seed=0",
            r"reward 'letters' raised ValueError: boom \x1b[2J (rewards.py line 2)",
        ),
    ],
)
def test_a_slip_ends_with_one_message_before_weights_load(
    skerry, prefect, monkeypatch, command, file, content, override, message
):
    monkeypatch.setattr(
        "skerry.hosts.training.load_policy", lambda *_, **__: pytest.fail("the weights were loaded")
    )
    if file:
        Path(file).write_text(content)
    code, _, errors = skerry(command, "config.toml", "--set", override)
    assert code == 2
    assert message in errors and len(errors.splitlines()) == 1


def test_a_reward_that_fails_only_on_real_output_ends_with_one_message():
    use_reward("def letters(completions):\n    return [{'42': 1}[c] for c in completions]")
    result = cli("train", "config.toml")
    assert result.returncode == 2
    assert re.fullmatch(r"error: .* reward 'letters' raised KeyError: .*\n", result.stderr)
    assert json.loads(cli("status", "runs/tiny", "--json").stdout)["state"] == "failed"


def test_a_prefect_server_that_is_down_is_named(monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", "http://127.0.0.1:9/api")
    result = cli("train", "config.toml")
    assert result.returncode == 2
    assert result.stderr.startswith("error: the Prefect server at http://127.0.0.1:9/api")


def test_help_imports_no_heavy_library():
    imports = cli("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "cyclopts" in imports
    assert not re.search(r"\| +(torch|prefect|mlflow|transformers|pyarrow)$", imports, re.MULTILINE)


@pytest.mark.parametrize(
    "arguments",
    [["[red]\x1b[2J"], ["status", "--[red]\x1b[2J"], ["status", "runs", "--step", "[red]\x1b[2J"]],
)
def test_a_slip_in_a_command_is_quoted_as_text(skerry, arguments):
    code, output, errors = skerry(*arguments)
    assert (code, output) == (2, "")
    assert errors.startswith("error: ") and r"[red]\x1b[2J" in errors and "\x1b" not in errors


def test_check_warns_of_a_monitor_that_lacks_its_key(skerry):
    code, _, errors = skerry("check", "config.toml", "--set=wandb.project=mine")
    assert code == 0 and re.match("warning: .*WANDB_API_KEY", errors)


def test_a_traceback_is_text_too(skerry, monkeypatch):
    def fail(folder):
        raise RuntimeError("\x1b]0;title\x07")

    monkeypatch.setattr("skerry.cli.init.write_task", fail)
    code, _, errors = skerry("init")
    assert code == 1
    assert errors.startswith("Traceback") and errors.endswith("RuntimeError: \\x1b]0;title\\x07\n")


def test_check_and_eval_show_rows_and_errors_as_text(skerry):
    Path("train.jsonl").write_text(json.dumps({"prompt": "[red]a\x1b[2J\rb\nThe config is fine.\u202e"}))
    use_reward("def letters(completions):\n    raise ValueError('\\x1b[2J')")
    config = ["config.toml", "--set=envs.0.eval_data=train.jsonl", "--set=envs.0.rewards.0.on_error=0"]
    checked, scored = skerry("check", *config)[1], skerry("eval", *config, "--limit=1")[1]
    assert "[red]a\\x1b[2J\\rb\n  | The config is fine.\\u202e" in checked
    assert r"[red]a\x1b[2J\rb\nThe config is fine.\u202e" in scored
    assert all(r"ValueError: \x1b[2J" in output and "\x1b" not in output for output in (checked, scored))


def test_a_terminal_gets_a_bar(prefect):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-P", "-m", "skerry", "train", "config.toml"]
    process = subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"})
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
    assert process.wait() == 0
    assert re.search(r"━.* step 4/4  reward .* tokens/s .* left", screen.decode())


@pytest.mark.slow
def test_the_uis_show_a_run_while_it_trains_and_leave_no_process():
    use_reward(
        "import os, time\n"
        "def letters(completions, trainer_state):\n"
        "    while trainer_state.global_step == 2 and not os.path.exists('go'): time.sleep(0.05)\n"
        "    return list(map(len, completions))"
    )
    marker, name = uuid4().hex, f"run-{uuid4().hex}"
    options = {"env": os.environ | {"TEST_MARKER": marker}, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-P", "-m", "skerry"]
    settings = [
        f"--set=name={name}",
        f"--set=mlflow.experiment={name}",
        "--set=envs.0.rewards.0.timeout_seconds=300",
    ]
    training = subprocess.Popen([*command, "train", "config.toml", *settings], **options)
    ui = subprocess.Popen([*command, "ui", "--prefect-port=0", "--mlflow-port=0"], **options)
    try:
        prefect_url, mlflow_url = (ui.stdout.readline().split()[1] for _ in range(2))
        web = httpx.Client(trust_env=False, follow_redirects=True, timeout=30)
        for url in (prefect_url, mlflow_url):
            assert url.startswith("http://127.0.0.1:") and "<html" in web.get(url).text.lower()
        only = {"flow_runs": {"name": {"any_": [name]}}}
        wait_for(
            lambda: "train-step-2" in web.post(f"{prefect_url}/api/task_runs/filter", json=only).text, 120
        )
        api = f"{mlflow_url}/api/2.0/mlflow"

        def logged_run():
            found = web.get(f"{api}/experiments/get-by-name", params={"experiment_name": name}).json()
            ids = [found.get("experiment", {}).get("experiment_id", "0")]
            runs = web.post(f"{api}/runs/search", json={"experiment_ids": ids}).json().get("runs", [])
            return next((run for run in runs if "train_seconds" in str(run)), None)

        run = wait_for(logged_run, 120)
        assert run["info"]["status"] == "RUNNING"
        table = {"run_uuid": run["info"]["run_id"], "path": "samples/step-000001.json"}
        assert "completion" in web.get(f"{mlflow_url}/get-artifact", params=table).json()["columns"]
        Path("go").touch()
        assert training.wait(120) == 0
        tasks = web.post(f"{prefect_url}/api/task_runs/filter", json=only).json()
        assert {task["name"]: task["state_type"] for task in tasks}["export-model"] == "COMPLETED"
    finally:
        Path("go").touch()
        ui.send_signal(signal.SIGINT)
        for process in (training, ui):
            process.communicate(timeout=120)
    wait_for(lambda: not marked_processes(marker), 10)
