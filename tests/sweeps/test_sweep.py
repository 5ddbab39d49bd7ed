import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean
from uuid import uuid4

import pytest
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from tiny import cli, marked_processes, wait_for

import skerry
from skerry.store.run_store import RunStore
from skerry.store.status import read_status
from skerry.store.sweep_store import SweepStore

pytestmark = pytest.mark.usefixtures("project", "prefect")

SWEEP = """
[mlflow]
experiment = "nightly"
tags = { team = "rl" }

[sweep]
seeds = [0, 1]
max_concurrent = 2
parameters = { "optimizer.lr" = [1e-7, -1, 1e-2] }
"""


@pytest.mark.slow
def test_a_killed_sweep_resumes_and_names_its_best_trial(prefect, mlflow):
    name = f"sweep-{uuid4().hex[:8]}"
    Path("config.toml").write_text(Path("config.toml").read_text().replace('"tiny"', f'"{name}"') + SWEEP)
    store, command = (
        SweepStore(f"runs/{name}"),
        [sys.executable, "-P", "-m", "skerry", "sweep", "config.toml"],
    )
    with subprocess.Popen(command, env=os.environ | {"TEST_MARKER": name}) as first:
        try:
            wait_for(lambda: len(store.trials()) > 1 and store.trials()[0].objective is not None, 200)
        finally:
            first.kill()
    wait_for(lambda: not marked_processes(name), 10)

    status = skerry.sweep("config.toml")
    runs = {(t.number, seed): store.run(t, seed) for t in status.trials for seed in (0, 1) if not t.errors}
    assert [run.last_attempt().number for run in runs.values()] == [1] * 4
    for trial in (status.trials[0], status.trials[2]):
        assert trial.objective == fmean(read_status(runs[trial.number, s]).evals[-1].reward for s in (0, 1))
    assert "optimizer.lr: Input should be greater than or equal to 0" in status.trials[1].errors[0]
    assert status.best == 2 and status.best_runs == [str(runs[2, seed].root) for seed in (0, 1)]
    assert [bool(list(Path(run.root).rglob("*.safetensors"))) for run in runs.values()] == [
        False,
        False,
        True,
        True,
    ]
    assert "Best: trial 2 (optimizer.lr=0.01)" in cli("status", store.root).stdout
    assert json.loads(cli("status", store.root, "--json").stdout)["best"] == 2

    parents = prefect.read_flow_runs(flow_run_filter=FlowRunFilter(name={"any_": [name]}))
    children = prefect.read_flow_runs(
        flow_run_filter=FlowRunFilter(parent_flow_run_id={"any_": [p.id for p in parents]})
    )
    assert {run.last_attempt().flow_run_id for run in runs.values()} <= {str(child.id) for child in children}
    only = TaskRunFilter(
        flow_run_id={"any_": [child.id for child in children]}, name={"like_": "sample-base-model"}
    )
    states = wait_for(lambda: len(found := prefect.read_task_runs(task_run_filter=only)) == 4 and found)
    assert sorted(task.state_name for task in states) == ["Cached", "Cached", "Cached", "Completed"]

    experiment = [mlflow.get_experiment_by_name("nightly").experiment_id]
    (parent,) = mlflow.search_runs(experiment, f"tags.`skerry.run_id` = '{status.id}'")
    assert (parent.data.tags["skerry.best_trial"], parent.data.tags["best.optimizer.lr"]) == ("2", "0.01")
    assert parent.data.metrics["best_objective"] == status.trials[2].objective
    nested = mlflow.search_runs(experiment, f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'")
    assert sorted(run.data.tags["trial"] for run in nested) == ["0", "0", "2", "2"]
    for tag in ("team", "skerry.model_revision", "skerry.data_sha256", "skerry.rewards_sha256"):
        assert {run.data.tags[tag] for run in nested} == {parent.data.tags[tag]}

    with pytest.raises(skerry.UserError, match=r"was run with other settings \(sweep.seeds; steps\)"):
        skerry.sweep("config.toml", ["steps=9", "sweep.seeds=[5]"])
    with pytest.raises(skerry.UserError, match="is not a run"):
        skerry.train("config.toml")
    assert store.status() == status and RunStore(status.best_runs[0]).has_model()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], r"has no \[sweep\] table"),
        (["sweep.parameters.optimizer.lrr=[1, 2]"], "Did you mean 'optimizer.lr'"),
        (["sweep.parameters.steps=[1]", "envs.0.eval_data=null"], "needs eval_data"),
        (
            ["sweep.parameters.steps=[1]", "sweep.objective=rewrad"],
            "trial 0 has finished, but .*no figure 'rewrad'",
        ),
    ],
)
def test_a_sweep_that_cannot_work_says_why(overrides, message):
    with pytest.raises(skerry.UserError, match=message):
        skerry.sweep("config.toml", overrides)
