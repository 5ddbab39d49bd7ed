import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from skerry.cli.curve import draw_curve, figure
from skerry.config.canonical import ResolvedConfig
from skerry.config.load import load_config
from skerry.episodes import Draw, Episode, Group, Task
from skerry.records import EvalRecord, StepRecord
from skerry.storage.location import Location
from skerry.store.run_store import Attempt, RunInfo, RunStore
from skerry.store.sweep_store import SweepInfo, SweepStore, Trial

HOSTILE = "[red]x[/] \x1b[2J\r\u202e\x7f\x85\n     9.000     +9.000 | forged"
SPELT_OUT = r"[red]x[/] \x1b[2J\r\u202e\x7f\x85"


def resolved(recipe):
    return ResolvedConfig(config=load_config(recipe), contents={}, dtype="float32")


def write_run(folder, rewards, evals=(), groups=(), state="finished", error=None):
    """`groups` are the last step's."""
    store = RunStore(folder)
    with store.writing():
        store.write_info(RunInfo())
        store.write_config(resolved("quickstart"))
        store.write_attempt(Attempt(number=1, state=state, error=error))
        for step, reward in enumerate(rewards, 1):
            figures = {"seconds": 2, "completion_tokens": 9, "mismatch_kl": 0, "metrics": {"loss": 1 / step}}
            store.history.write_step(StepRecord(step=step, reward=reward, policy_version=step, **figures))
        store.history.compact(len(rewards))
        for step, reward in evals:
            figures = {"basis": "", "standard_error": None, "scored": 4, "total": 4, "metrics": {}}
            store.history.write_evaluation(
                step, [EvalRecord(step=step, env="e", reward=reward, **figures)], []
            )
        if groups:
            store.history.write_rollouts(len(rewards), groups)
    return store


def group(number, episodes, prompt="Say it", retry=0, **fields):
    return Group(Draw("e", number, 0, retry), Task(prompt, {}, f"line {number}"), episodes, **fields)


def test_a_curve_puts_each_value_in_its_place():
    assert draw_curve({"*": {step: step / 10 for step in range(1, 10)}, "o": {0: 0.0, 10: 0.9}}, 80) == [
        "     0.900 |                  * o",
        *(f"           |{' ' * 2 * step}*" for step in range(8, 0, -1)),
        "     0.000 |o",
        "           +---------------------",
        "      step  0                  10",
    ]


def test_a_long_curve_shows_the_means_of_its_columns():
    lines = draw_curve({"*": {step: step // 5000 + (-1) ** step * 0.5 for step in range(10_000)}}, 60)
    assert (len(lines), max(map(len, lines))) == (12, 60)
    assert [line.count("*") for line in lines[:10]] == [24, *[0] * 8, 24]


def test_curves_with_little_to_draw():
    assert draw_curve({"*": {1: 0.5, 2: float("nan")}, "o": {}}, 80) == []
    assert draw_curve({"*": {1: -2.0, 2: -2.0}}, 5)[0] == f"    -2.000 |*{' ' * 18}*"
    assert [figure(v) for v in (None, 0, 0.5, 2e-5, -3e7)] == [
        "none",
        "0.000",
        "0.500",
        "2.0e-05",
        "-3.0e+07",
    ]


def test_a_run_shows_its_curve_and_how_to_see_its_samples(skerry, root):
    episodes = [Episode([], "a", False, 1.0)]
    write_run(root / "one", [0.1, None, 0.9], [(0, 0.2), (3, 0.7)], [group(1, episodes)], "running")
    code, output, _ = skerry("status", root / "one")
    assert code == 0 and output.startswith(f"{root}/one: stopped at step 3 of 30\n")
    assert "".join(re.findall(r"(?m)^.{11}\| *([*o])$", output)) == "*oo*"
    assert re.search(r"(?m)^ +2 +none +2\.0 +9 +0\.0e\+00$", output)
    suggested = shlex.split(output.splitlines()[-1].removeprefix("samples: skerry "))
    assert skerry(*suggested)[1].startswith(f"{root}/one: step 3\n")
    status = json.loads(skerry("status", root / "one", "--json")[1])
    assert [(step["reward"], step["metrics"]) for step in status["steps"][:2]] == [
        (0.1, {"loss": 1}),
        (None, {"loss": 0.5}),
    ]


def test_a_long_run_fits_a_screen(skerry, tmp_path):
    evals = [(step, 0.9 if step == 70 else 0.1) for step in range(0, 201, 10)]
    write_run(tmp_path / "long", [step / 200 for step in range(200)], evals)
    output = skerry("status", tmp_path / "long")[1]
    assert len(output.splitlines()) < 40
    assert re.findall(r"eval at step (\d+)", output) == ["0", "70", "180", "190", "200"]
    assert "of 21 evaluations" in output


def test_a_run_without_rewards_shows_its_loss(skerry, tmp_path):
    write_run(tmp_path / "sft", [None] * 4)
    assert "\nloss\n     1.000 |*\n" in skerry("status", tmp_path / "sft")[1]


def test_a_store_lists_its_runs_even_if_one_is_damaged(skerry, root, monkeypatch):
    write_run(root / "good", [0.1, 0.4], [(0, 0.2), (2, 0.7)])
    write_run(root / "failed", [], state="failed", error=HOSTILE)
    (root / "damaged" / "run.json").write_bytes(b"{")
    (root / "notes.txt").write_bytes(b"mine")
    with (sweep := SweepStore(root / "search")).writing():
        sweep.write_info(SweepInfo(resolved=resolved("sweep")))
        for number, score in enumerate([0.5, None]):
            sweep.write_trial(Trial(number=number, values={}, scores={0: score}))

    output = skerry("status", root)[1]
    assert output.splitlines()[1:6] == [
        "  name     kind   state           done  reward  held-out",
        "  damaged  run    unreadable",
        "  failed   run    failed          0/30",
        "  good     run    finished        2/30   0.400     0.700",
        "  search   sweep  not running  1 trial",
    ]
    assert "run.json is damaged" in output.splitlines()[6]
    assert output.splitlines()[7:] == [f"error in failed: {SPELT_OUT}\\n     9.000     +9.000 | forged"]
    runs = json.loads(skerry("status", root, "--json")[1])["runs"]
    assert (runs[1]["error"], runs[2]["run"], runs[2]["eval_reward"]) == (HOSTILE, f"{root}/good", 0.7)
    assert json.loads(skerry("status", root / "search", "--json")[1])["best"] == 0
    assert "needs one of the runs inside" in skerry("status", root / "search", "--step=1")[2]
    monkeypatch.setenv("SKERRY_STORE", str(root))
    assert skerry("status")[1] == output


def test_a_step_shows_each_completion_reward_and_advantage_as_text(skerry, root):
    talk = {
        "opening": [{"role": "user", "content": "Go"}],
        "messages": [{"role": "assistant", "content": "5"}],
    }
    groups = [
        group(
            1,
            [
                Episode([], HOSTILE, True, 1.0, {"a": 0.75, "b": 0.25}, advantage=0.5),
                Episode([], "no", False, 0.0, {"a": 0.0}, advantage=-0.5),
                Episode([], "", False, None, errors={"a": "raised\nKeyError"}),
            ],
            prompt="Two\nlines",
        ),
        group(
            1, [Episode([], "5", False, 0.0, agent="x", ending="max_turns", **talk)], retry=1, rejected_by="f"
        ),
    ]
    write_run(root / "one", [0.5, 0.5], groups=groups)
    assert skerry("status", root / "one", "--step", "last")[1].splitlines()[2:] == [
        "group 1 of 2: env e, line 1",
        "               prompt | Two",
        "                      | lines",
        "    reward  advantage",
        f"     1.000     +0.500 | {SPELT_OUT}",
        "                      |      9.000     +9.000 | forged",
        "                        (cut off; a 0.750; b 0.250)",
        "     0.000     -0.500 | no",
        "      none       none | ",
        "                        (a raised\\nKeyError)",
        "",
        "group 2 of 2: env e, line 1, retry 1, not trained (f)",
        "               prompt | Say it",
        "    reward  advantage",
        "     0.000       none | user:",
        "                      |     Go",
        "                      | assistant:",
        "                      |     5",
        "                        (agent x; ended as max_turns)",
    ]
    first, second = json.loads(skerry("status", root / "one", "--step=2", "--json")[1])["groups"]
    assert [(e["completion"], e["reward"], e["advantage"]) for e in first["episodes"]] == [
        (HOSTILE, 1, 0.5),
        ("no", 0, -0.5),
        ("", None, None),
    ]
    assert second["episodes"][0]["messages"] == talk["opening"] + talk["messages"]


def test_what_is_not_there_is_named(skerry, root):
    write_run(root / "one", [0.5, 0.5])
    write_run(root / "new", [])
    for arguments, message in [
        ([root / "one", "--step=3"], "has no episodes of step 3; its steps are 1 to 2"),
        ([root / "one", "--step=1"], "has no episodes of step 1; their file was deleted"),
        ([root / "new", "--step=last"], "has not finished a step"),
        ([root, "--step=1"], f"--step needs one run, such as {root}/new"),
        ([root / "eno"], f"there is no run at {root}/eno, nor any in it; `skerry status '{root}'` lists"),
    ]:
        code, output, errors = skerry("status", *arguments)
        assert (code, output) == (2, "") and message in errors


@pytest.fixture
def command(tmp_path):
    write_run(Location(tmp_path) / "one", [0.5], groups=[group(1, [Episode([], "line\n" * 20_000, False)])])
    return [sys.executable, "-P", "-m", "skerry", "status", tmp_path / "one"]


def test_status_imports_only_what_it_needs(command):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    names = set(re.findall(r"(?m)\| +(\S+)$", imports))
    assert "skerry.store.status" in names
    assert not names & {"torch", "prefect", "mlflow", "transformers", "pandas", "skerry.config.schema"}


def test_a_reader_that_leaves_early_is_no_error(command):
    with subprocess.Popen([*command, "--step=1"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().endswith(b"step 1\n")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
