"""The flow, on real Prefect and MLflow."""

import asyncio
import json
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from prefect import settings
from prefect.client.schemas.filters import FlowRunFilter
from prefect.flows import load_flow_from_entrypoint
from tiny import END_OF_TURN, EOS, REWARDS, save_model, use_reward, wait_for
from transformers import AutoModelForCausalLM, AutoTokenizer

import skerry
from skerry.store.run_store import RunStore
from skerry.store.status import read_status
from skerry.trainer.trainer import Trainer

pytestmark = pytest.mark.usefixtures("project", "prefect")


def train(**overrides):
    return skerry.train("config.toml", {key.replace("__", "."): value for key, value in overrides.items()})


def task_runs(prefect, status, last="export-model"):
    only = FlowRunFilter(id={"any_": [RunStore(status.run).last_attempt().flow_run_id]})

    def settled():
        runs = {run.name: run for run in prefect.read_task_runs(flow_run_filter=only)}
        return last in runs and all(run.state and run.state.is_final() for run in runs.values()) and runs

    return wait_for(settled)


def test_a_model_learns_and_its_export_scores_the_same_in_plain_transformers(mlflow, mlflow_run):
    status = train(steps=25, groups_per_step=8, group_size=8)
    assert (status.state, status.step, [e.step for e in status.evals]) == ("finished", 25, [0, 25])
    assert status.steps[0].reward < 0.4 and status.steps[-1].reward > 0.9
    assert all(record.mismatch_kl is None or record.mismatch_kl < 1e-6 for record in status.steps)

    module = AutoModelForCausalLM.from_pretrained(status.model_uri)
    tokenizer = AutoTokenizer.from_pretrained(status.model_uri)
    assert module.generation_config.eos_token_id == [EOS, END_OF_TURN]
    for row in RunStore(status.run).history.eval_rollouts(25):
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": row["prompt"]}], return_tensors="pt"
        )
        output = module.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
        assert output.tolist() == row["samples"][0]["completion_ids"]

    run = mlflow_run(status)
    curve = mlflow.get_metric_history(run.info.run_id, "reward")
    assert sorted((m.step, m.value) for m in curve) == [(r.step, r.reward) for r in status.steps]
    assert run.data.metrics["eval/letters/reward"] == status.evals[-1].reward
    assert (run.info.status, run.data.params["optimizer.lr"]) == ("FINISHED", "0.01")
    table = mlflow.load_table(run.info.experiment_id, "samples/step-000003.json", [run.info.run_id])
    stored = {(row["prompt"], row["completion"]) for row in RunStore(status.run).history.rollouts(3)}
    assert len(table) == 16 and set(zip(table["prompt"], table["completion"], strict=True)) <= stored


def test_each_stage_is_a_task_with_edges_even_when_results_persist_globally(prefect):
    envs = [
        {
            "name": "a",
            "data": "train.jsonl",
            "eval_data": "test.jsonl",
            "rewards": ["rewards.py:letters"],
            "ratio": 2,
        },
        {
            "name": "b",
            "data": "test.jsonl",
            "rewards": ["rewards.py:letters"],
            "sampling": {"temperature": 0.7},
        },
    ]
    with settings.temporary_settings({settings.PREFECT_RESULTS_PERSIST_BY_DEFAULT: True}):
        status = train(steps=2, envs=envs)
    runs = task_runs(prefect, status)
    stages = ["generate-rollouts-a", "generate-rollouts-b", "filter-groups", "train-step", "publish-weights"]
    once = [
        "connect-clients",
        "evaluate-0",
        "sample-base-model-a",
        "evaluate-2",
        "checkpoint-2",
        "export-model",
    ]
    assert set(runs) == {*once, *(f"{stage}-{step}" for stage in stages for step in (1, 2))}
    assert {runs[f"{stage}-2"].state.name for stage in stages} == {"Completed"}

    def parents(name):
        ids = {edge.id for edges in runs[name].task_inputs.values() for edge in edges}
        return {other for other, run in runs.items() if run.id in ids}

    assert parents("generate-rollouts-a-2") == {"publish-weights-1"}
    assert parents("filter-groups-2") == {"generate-rollouts-a-2", "generate-rollouts-b-2"}
    assert (parents("train-step-2"), parents("publish-weights-2")) == ({"filter-groups-2"}, {"train-step-2"})
    assert [record.policy_version for record in status.steps] == [1, 2]
    assert [row["env"] for row in RunStore(status.run).history.rollouts(1)].count("b") == 4


def test_the_base_models_completions_are_cached_but_never_its_rewards(prefect, project):
    first = train(steps=1, name="first", eval__max_tokens=5)
    use_reward(REWARDS.replace("/ 6", "/ 6 + 10"))
    second = train(steps=1, name="second", eval__max_tokens=5)
    other = train(steps=1, name="other", eval__max_tokens=5, model=save_model(project / "model", seed=1))
    states = [task_runs(prefect, s)["sample-base-model-letters"].state.name for s in (first, second, other)]
    assert states == ["Completed", "Cached", "Completed"]
    assert second.evals[0].reward == pytest.approx(first.evals[0].reward + 10)


def test_a_half_written_cache_entry_is_sampled_again():
    first = train(steps=1, name="first")
    storage = settings.get_current_settings().results.local_storage_path
    assert [path.write_bytes(path.read_bytes()[:40]) for path in storage.iterdir() if path.is_file()]
    assert train(steps=1, name="second").evals == first.evals


def test_math_answer_scores_a_right_answer_inside_the_flow():
    use_reward(
        "from skerry.rewards import math_answer\n"
        "letters = lambda completions, answer: math_answer([f'So it is {a}.' for a in answer], answer)"
    )
    for workers in (0, 1):
        assert train(steps=1, name=f"workers-{workers}", reward_workers=workers).steps[0].reward == 1


def test_a_step_without_signal_changes_nothing_and_ten_stop_the_run():
    use_reward("letters = lambda completions: [0.35] * len(completions)")
    with pytest.raises(skerry.UserError, match="no learning signal"):
        train(steps=12)
    status = read_status(RunStore("runs/tiny"))
    assert (status.state, status.step) == ("failed", 9)
    assert {(r.policy_version, r.mismatch_kl, r.metrics["groups/zero_advantage"]) for r in status.steps} == {
        (0, None, 3)
    }
    use_reward(REWARDS)
    restarted = train()
    assert restarted.id != status.id
    assert [record.policy_version for record in restarted.steps] == [1, 2, 3, 4]


def test_a_storage_error_is_retried_and_an_applied_step_is_not_applied_again(monkeypatch):
    expected = train(name="unbroken").weights_sha256
    from skerry.run.run import Run

    def failing_once(real):
        def call(*arguments):
            result = real(*arguments)
            if not failed.get(real):
                failed[real] = True
                raise OSError("flaky disk")
            return result

        return call

    failed = {}
    monkeypatch.setattr(Run, "_apply", failing_once(Run._apply))
    monkeypatch.setattr(Trainer, "save", failing_once(Trainer.save))
    assert (train().weights_sha256, len(failed)) == (expected, 2)


def test_a_users_filter_refills_through_the_same_tasks():
    Path("mine.py").write_text("odd = lambda group: 'keep' if group.draw.number % 2 else 'replace'")
    status = train(steps=1, envs__0__filters=["mine.py:odd"])
    rows = RunStore(status.run).history.rollouts(1)
    assert sorted({row["draw"] for row in rows if not row["rejected_by"]}) == [1, 3, 5]
    assert status.steps[0].metrics["groups/odd"] == 3


def test_it_runs_under_a_notebooks_event_loop_and_leaves_no_process():
    async def cell():
        return skerry.train(Path("config.toml"), ["steps=1"])

    before = psutil.Process().children()
    assert asyncio.run(cell())["steps"][0]["step"] == 1
    assert psutil.Process().children() == before


def test_bfloat16_trains_and_exports_in_bfloat16():
    status = train(trainer__dtype="bfloat16")
    assert status.steps[-1].policy_version == 4
    assert AutoModelForCausalLM.from_pretrained(status.model_uri).dtype == torch.bfloat16


def test_the_deployments_entrypoint_takes_its_parameters():
    deployment, *_ = yaml.safe_load((Path(__file__).parents[2] / "prefect.yaml").read_text())["deployments"]
    parameters = json.loads('{"config": "config.toml", "overrides": ["steps=1"]}')
    assert load_flow_from_entrypoint(deployment["entrypoint"])(**parameters).state == "finished"


@pytest.mark.slow
def test_memory_and_step_time_are_flat_over_a_thousand_steps(prefect):
    use_reward(
        "import psutil, zlib\n"
        "def letters(completions, log_metric):\n"
        "    log_metric('driver_mb', psutil.Process().parent().memory_info().rss / 1e6)\n"
        "    return [zlib.crc32(text.encode()) % 10 for text in completions]"
    )
    status = train(steps=1000, groups_per_step=1, sampling__max_tokens=2, optimizer__lr=1e-6)
    early, late = (status.steps[index].metrics["envs/letters/logged/driver_mb"] for index in (200, 999))
    assert late - early < 40
    # The fastest of 200 steps, which a busy machine does not move.
    fastest = [min(record.seconds for record in status.steps[start : start + 200]) for start in (0, 800)]
    assert fastest[1] < 2 * fastest[0]
    only = FlowRunFilter(id={"any_": [RunStore(status.run).last_attempt().flow_run_id]})
    sizes = {
        artifact.key: len(str(artifact.data)) for artifact in prefect.read_artifacts(flow_run_filter=only)
    }
    assert sizes.keys() == {"progress", "report", "mlflow"} and sizes["report"] < 15_000
