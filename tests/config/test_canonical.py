import shutil
from pathlib import Path

import pytest
from tiny import save_model

from skerry.config.load import load_config
from skerry.run.plan import Plan
from skerry.sync.contracts import algorithm_spec


def resolve(*overrides, file="config.toml"):
    return Plan(load_config(file, overrides)).resolve()


def spec(resolved):
    return algorithm_spec(resolved.config).sha256


def test_spelling_and_place_change_nothing(project, model):
    moved = shutil.copytree(project, project.with_name(project.name + "-moved"))
    shutil.copytree(model, moved / "model")
    (moved / "train.csv").write_text("Answer;Prompt\n" + "".join(f"{n};Say {n}\n" for n in range(7)))
    respelt = resolve(
        *("model=model", "envs.0.data=train.csv", "seed=0", "envs.0.sampling.temperature=1", "loss.type=ipo"),
        *("steps=99", "checkpoint.keep=5", "eval.every_steps=2", "mlflow.enabled=false", "name=other"),
        file=moved / "config.toml",
    )
    assert respelt.differences(resolve()) == []
    assert spec(respelt) == spec(resolve())


def test_differences_name_each_field_with_both_values(project):
    found = resolve("optimizer.lr=0.5", "envs.0.rewards.0.weight=2").differences(resolve())
    assert found == ["optimizer.lr: 0.01 -> 0.5", "envs.0.rewards.0.weight: 1 -> 2"]


def test_data_weights_and_imported_neighbours_count_by_content(project):
    Path("rewards.py").write_text("def letters(completions):\n    from helper import score\n")
    Path("helper.py").write_text("score = 1")
    before = resolve(f"model={save_model(project / 'model')}")
    Path("helper.py").write_text("score = 2")
    Path("train.jsonl").write_text(Path("train.jsonl").read_text().replace('"3"', '"three"'))
    after = resolve(f"model={save_model(project / 'model', seed=1)}")
    fields = [line.partition(":")[0] for line in after.differences(before)]
    assert fields == ["model", "envs.0.data", "envs.0.rewards.0.function"]


@pytest.mark.parametrize(
    ("override", "same"),
    [
        ("envs.0.data=test.jsonl", True),
        ("envs.0.rewards=['similarity']", True),
        ("envs.0.name=other", True),
        ("loss.epsilon=0.1", False),
        ("envs.0.filters=[]", False),
        ("sampling.temperature=0.7", False),
    ],
)
def test_the_spec_covers_how_a_run_learns_and_not_from_what(project, override, same):
    assert (spec(resolve(override)) == spec(resolve())) == same


def test_steps_count_only_where_the_schedule_decays(project):
    decaying = "optimizer.schedule=cosine"
    assert resolve(decaying, "steps=9").differences(resolve(decaying)) == ["steps: 4 -> 9"]


def test_settings_that_a_config_does_not_use_leave_its_hash_as_it_was_in_the_first_release(project):
    assert set(resolve().canonical("drop")["envs"][0]) == {"name", "data", "rewards", "sampling"}
    assert spec(resolve()) == "3e897c18598d98335fdf6b8a1c75f864c4c0136f62fc022962b99c6f83e01ee7"
