import json
import shlex
import tomllib
from pathlib import Path

import pytest

FILES = ["rewards.py", "task.toml", "test.csv", "train.csv"]


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def names(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def test_init_then_train_works_in_an_empty_folder(skerry, model, prefect):
    code, output, _ = skerry("init")
    assert (code, names()) == (0, FILES)
    commands = [shlex.split(line) for line in output.splitlines() if line.startswith(("  skerry", "  cd"))]
    assert [words[1] for words in commands] == ["check", "train"]
    for words in commands:
        assert skerry(*words[1:], f"--set=model={model}", "--set=steps=2")[0] == 0
    status = json.loads(skerry("status", "runs/task", "--json")[1])
    assert (status["state"], status["steps"][-1]["policy_version"]) == ("finished", 2)
    assert [(record["step"], record["scored"]) for record in status["evals"]] == [(0, 32), (2, 32)]
    assert Path(status["model_uri"], "model.safetensors").is_file()


def test_a_new_folder_is_made_and_its_name_is_quoted(skerry):
    folder = Path("my tasks/it's $(one)").absolute()
    (line,) = [line for line in skerry("init", folder)[1].splitlines() if line.startswith("  cd ")]
    assert (shlex.split(line), names(folder)) == (["cd", str(folder)], FILES)


@pytest.mark.parametrize("name", FILES)
def test_nothing_is_written_if_one_file_exists(skerry, name):
    Path(name).write_text("mine")
    code, _, errors = skerry("init")
    assert (code, names(), Path(name).read_text()) == (2, [name], "mine")
    assert f"{name} exists, so nothing was written" in errors


def test_a_link_is_not_written_through(skerry):
    Path("rewards.py").symlink_to("elsewhere.py")
    assert (skerry("init")[0], names(), Path("rewards.py").is_symlink()) == (2, ["rewards.py"], True)


@pytest.mark.parametrize(("folder", "message"), [("file", "file exists"), ("file/below", "Not a directory")])
def test_a_file_is_no_folder(skerry, folder, message):
    Path("file").write_text("mine")
    code, _, errors = skerry("init", folder)
    assert (code, Path("file").read_text()) == (2, "mine") and message in errors


def test_the_wheel_holds_the_template():
    root = Path(__file__).parents[2]
    patterns = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    shipped = {file for pattern in patterns["skerry.configs"] for file in (root / "configs").glob(pattern)}
    assert shipped >= {root / "configs/init" / name for name in FILES}
