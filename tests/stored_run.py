"""Writes tests/stored/format-N: a tiny project with a run in the current format, stopped after step 3."""

import os
import shutil
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

from tiny import REWARDS, save_model, write_project

import skerry
from skerry.run.run import Run
from skerry.store.checkpoints import FORMAT_VERSION

SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4}


def write(project):
    save_model(project / "model", **SHAPE)
    write_project(project, "model")
    Path("rewards.py").write_text(REWARDS.lstrip())
    Path("config.toml").write_text(
        'store = "store"\nmlflow = { enabled = false }' + Path("config.toml").read_text()
    )
    skerry.train("config.toml", ["steps=2"])
    # As after a kill, step 3 has a record but no checkpoint.
    with (
        patch.object(Run, "save"),
        patch.object(Run, "begin_step", _until_step_3),
        suppress(KeyboardInterrupt),
    ):
        skerry.train("config.toml")
    config = Path("store/tiny/config.json")
    config.write_text(config.read_text().replace(f"{project}/", ""))


def _until_step_3(run, begin_step=Run.begin_step):
    if run.step == 3:
        raise KeyboardInterrupt
    return begin_step(run)


if __name__ == "__main__":
    target = Path(__file__).resolve().parent / "stored" / f"format-{FORMAT_VERSION}"
    if target.exists():
        raise SystemExit(f"{target} exists, and has to stay as its version wrote it")
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["SKERRY_HOME"] = home
        write(Path.cwd())
        shutil.copytree(folder, target, ignore=shutil.ignore_patterns("__pycache__"))
