"""What each released format stored still opens. tests/stored_run.py writes these folders."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import skerry
from skerry.run.export import export_run
from skerry.store.checkpoints import FORMAT_VERSION
from skerry.store.run_store import RunStore
from skerry.store.status import read_status


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def store(request, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / f"stored/format-{request.param}", tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    return RunStore("store/tiny")


def tasks(store, step):
    return [
        (row["draw"], row["prompt"], row["samples"][0]["prompt_ids"]) for row in store.history.rollouts(step)
    ]


def test_its_status_and_episodes_are_read(store):
    status = read_status(store)
    assert (status.state, status.step, status.checkpoints) == ("stopped", 3, [2])
    assert [(record.step, record.policy_version) for record in status.steps] == [(1, 1), (2, 2), (3, 3)]
    assert [(record.step, record.env, record.total) for record in status.evals] == [
        (0, "letters", 4),
        (2, "letters", 4),
    ]
    assert status.weights_sha256 == store.checkpoints.verified(2).files["weights.safetensors"].sha256
    for record in status.steps:
        rows = store.history.rollouts(record.step)
        assert set(rows[0]) - set(store.history.rollouts(record.step, tokens=False)[0]) == {"samples"}
        assert len(rows) == 12 and sum(row["reward"] for row in rows) / 12 == pytest.approx(record.reward)
    assert [row["prompt"] for row in store.history.eval_rollouts(2)] == [f"Say {n}" for n in range(7, 11)]


def test_its_checkpoint_exports_as_the_model_that_it_stored(store):
    export = export_run("store/tiny", "last", True, None)
    new, old = (
        load_file(Path(folder, "model.safetensors")) for folder in (export.folder, store.model_uri(2))
    )
    torch.testing.assert_close(new, old, rtol=0, atol=0)


def test_it_resumes_with_its_weights_optimizer_and_place_in_the_data(store, prefect):
    before, third = read_status(store), tasks(store, 3)
    status = skerry.train("config.toml", ["steps=3"])
    assert (status.id, status.state, status.checkpoints) == (before.id, "finished", [2, 3])
    assert (status.steps[:2], status.evals[:2], tasks(store, 3)) == (before.steps[:2], before.evals, third)

    # Another CPU may sample and round otherwise, so the step is checked by AdamW's own formula.
    old, new = (
        load_file(Path(folder, "weights.safetensors")) | load_file(Path(folder, "optimizer.safetensors"))
        for folder in map(store.checkpoints.folder, (2, 3))
    )
    settings = store.config().config.optimizer
    (beta1, beta2), name = settings.betas, "model.embed_tokens.weight"
    mean, square = new[f"{name}/exp_avg"], new[f"{name}/exp_avg_sq"]
    gradient = (mean - beta1 * old[f"{name}/exp_avg"]) / (1 - beta1)
    expected = beta2 * old[f"{name}/exp_avg_sq"] + (1 - beta2) * gradient**2
    torch.testing.assert_close(square, expected, rtol=1e-3, atol=1e-12)
    move = mean / (1 - beta1**3) / ((square / (1 - beta2**3)).sqrt() + settings.eps)
    torch.testing.assert_close(
        new[name], old[name] - settings.lr * (move + settings.weight_decay * old[name])
    )
