"""Whole runs of the algorithm family, LoRA, overlap and export."""

import json
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny import REWARDS, cli, save_model, use_reward
from transformers import AutoModelForCausalLM, Qwen2Config

import skerry
from skerry.config.load import RECIPES, load_config
from skerry.run.check import check_config
from skerry.run.evaluate import evaluate_config
from skerry.run.export import export_checkpoint
from skerry.storage.location import Location
from skerry.store.run_store import RunStore
from skerry.trainer.trainer import Trainer

pytestmark = pytest.mark.usefixtures("project", "prefect")

LEARNING = ["steps=25", "groups_per_step=8", "group_size=8"]
MINE = """
from skerry.algorithms import Algorithm

class Best(Algorithm):
    def __init__(self, weight):
        self.weight = weight

    async def group_finished(self, group):
        best, _ = max(group.scored, key=lambda scored: scored[1])
        best.samples[0].weigh("ce", 1 / self.weight)
"""


def train(*overrides):
    return skerry.train("config.toml", overrides)


def test_a_fresh_student_learns_from_a_trained_teacher_by_sft_and_by_opd():
    teacher = train("name=teacher", *LEARNING).model_uri
    for status in (
        train("name=sft", *LEARNING, "envs.0.algorithm.type=sft", f"sampling.source.model={teacher}"),
        train(
            "name=opd", *LEARNING, "envs.0.algorithm.type=opd", f"envs.0.algorithm.teacher.model={teacher}"
        ),
    ):
        assert status.evals[0].reward < 0.4 and status.evals[-1].reward > 0.85
        assert (status.steps[-1].mismatch_kl is None) == status.run.endswith("sft")


def test_envs_with_different_algorithms_share_one_batch(project):
    Path("mine.py").write_text(MINE)
    algorithms = [
        {"type": "rloo"},
        {"type": "max_rl"},
        {"type": "grpo", "scale": "batch", "length_penalty": True},
        {"type": "sft", "completion_column": "answer"},
        {"type": "opd", "teacher": {"model": str(save_model(project / "teacher", seed=1))}},
        {"type": "opsd", "demonstration_column": "answer"},
        {"type": "custom", "import_path": "mine.py:Best", "args": {"weight": 2}},
    ]
    envs = [
        {"name": a["type"], "data": "train.jsonl", "rewards": ["rewards.py:letters"], "algorithm": a}
        for a in algorithms
    ]
    status = skerry.train(
        "config.toml", {"envs": envs, "groups_per_step": 7, "steps": 2, "loss.type": "gspo"}
    )
    for record in status.steps:
        assert record.metrics["groups/kept"] == 7 and record.mismatch_kl < 1e-6
    assert {row["env"] for row in RunStore(status.run).history.rollouts(2)} == {a["type"] for a in algorithms}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["envs.0.algorithm={type = 'custom', import_path = 'mine.py:Best', args = {weight = 0}}"],
            "algorithm 'Best' raised ZeroDivisionError",
        ),
        (["envs.0.algorithm={type = 'custom', import_path = 'rewards.py:letters'}"], "not a subclass"),
        (["loss={type = 'custom', import_path = 'rewards.py:letters'}"], "loss 'letters' raised TypeError"),
        (["envs.0.algorithm.type=sft"], "no column 'completion'"),
        (["envs.0.algorithm.type=opsd"], "no column 'demonstration'"),
        (["lora.target_modules=['q_proj', 'c_attn']"], "'c_attn' is not one of this model's layers"),
        (["inference={type = 'vllm', executable = 'no-such-vllm'}"], "'no-such-vllm' was not found"),
        (["inference={type = 'vllm', executable = 'false'}"], "vLLM did not start"),
        (
            ["inference={type = 'vllm', urls = ['http://127.0.0.1:9'], connect_seconds = 0}"],
            "vLLM at http://127.0.0.1:9 has been down",
        ),
    ],
)
def test_a_slip_is_named(overrides, message):
    Path("mine.py").write_text(MINE)
    with pytest.raises(skerry.UserError, match=message):
        train(*overrides)


# Those on the quickstart's words. test_agents.py and test_other_libraries.py have the rest.
@pytest.mark.parametrize(
    "recipe", sorted(p.stem for p in RECIPES.glob("*.toml") if "words-train" in p.read_text())
)
def test_each_small_recipe_trains(recipe, model):
    shutil.copytree(model, "runs/quickstart/model")
    status = skerry.train(recipe, {"model": model, "steps": 1, "name": "tried", "envs.0.eval_data": None})
    assert status.steps[0].policy_version == 1


def test_the_lora_7b_recipe_fits_one_80_gb_gpu_by_the_estimate(project):
    folder = save_model(project / "shape")
    Qwen2Config(
        vocab_size=152064, hidden_size=3584, intermediate_size=18944, num_hidden_layers=28,
        num_attention_heads=28, num_key_value_heads=4, max_position_embeddings=32768,
    ).save_pretrained(folder)  # fmt: skip
    Path("gsm8k.jsonl").write_text(json.dumps({"question": "x" * 1000, "answer": "#### 1"}))
    overrides = {"model": folder, "envs.0.data": "gsm8k.jsonl", "envs.0.eval_data": None}
    needs = check_config(load_config("lora-7b", overrides)).gpu_memory
    assert (round(needs.parameters / 1e9, 1), round(needs.trained_parameters / 1e6)) == (7.6, 81)
    assert 35 < needs.total_gb < 80
    teacher = {"envs.0.algorithm": {"type": "opd", "teacher": {"model": folder}}}
    assert check_config(load_config("lora-7b", overrides | teacher)).gpu_memory.total_gb > needs.total_gb + 15


def test_lora_learns_stores_no_base_weight_and_exports_merged_or_not(mlflow, model):
    status = train(*LEARNING, "lora.rank=8", "eval.every_steps=10", "checkpoint.keep=9")
    assert status.evals[-1].reward > 0.85
    for file in Path(status.run).rglob("*.safetensors"):
        assert all("lora_" in name for name in load_file(file))
    ((record, _),) = evaluate_config(load_config("config.toml", {"model": status.model_uri}))
    assert record.reward == status.evals[-1].reward

    name = Path.cwd().name
    result = cli("export", status.run, "--output", "merged", "--register", name)
    assert result.returncode == 0 and f"Registered as {name}, version 1" in result.stdout
    uploaded = Path(mlflow.get_model_version(name, "1").source.removeprefix("file://"))
    adapter, _ = export_checkpoint(RunStore(status.run), "25", merge=False, output=None)
    ids = torch.tensor([[0, 5, 6, 7]])
    folders = [status.model_uri, "merged", uploaded, adapter, model]
    trained, *exports, base = (
        AutoModelForCausalLM.from_pretrained(str(folder))(ids).logits for folder in folders
    )
    for logits in exports:
        torch.testing.assert_close(logits, trained, atol=1e-4, rtol=0)
    assert (trained - base).abs().max() > 0.1
    assert not Path("merged/adapter_config.json").exists() and Path("merged/tokenizer.json").exists()


def test_export_takes_the_best_or_a_chosen_step_and_overwrites_nothing():
    use_reward(
        "letters = lambda completions, trainer_state: "
        "[len(c) + 99 * (trainer_state.global_step == 2) for c in completions]"
    )
    store = RunStore(train("eval.every_steps=1", "checkpoint.keep=1").run)
    folder, step = export_checkpoint(store, "best", merge=True, output=None)
    saved, exported = (
        load_file(store.checkpoints.folder(2) / "weights.safetensors"),
        load_file(folder / "model.safetensors"),
    )
    assert step == 2
    torch.testing.assert_close(exported, saved, atol=0, rtol=0)
    for which, output, message in [
        ("3", None, r"steps kept are \[2, 4\]"),
        ("last", Location("."), "not an empty folder"),
    ]:
        with pytest.raises(skerry.UserError, match=message):
            export_checkpoint(store, which, True, output)


@pytest.mark.parametrize("age", [1, 2])
def test_with_overlap_later_rollouts_are_scored_while_the_trainer_steps(age, monkeypatch):
    # Each side waits for the other, so the run can finish only if they overlap.
    use_reward(
        REWARDS.replace("def letters", "def plain") + "import os, time\n"
        "def letters(completions, trainer_state):\n"
        "    step = trainer_state.global_step\n"
        "    while step and not os.path.exists(f'training-{step}'): time.sleep(0.01)\n"
        "    open(f'scored-{step + 1}', 'w')\n"
        "    return plain(completions)\n"
    )
    real, calls = Trainer.step, []

    def step(self, samples, *rest):
        calls.append([self.version - sample.policy_version for sample in samples])
        Path(f"training-{len(calls)}").touch()
        deadline = time.monotonic() + 20
        while len(calls) < 5 and not Path(f"scored-{len(calls) + 1}").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return real(self, samples, *rest)

    monkeypatch.setattr(Trainer, "step", step)
    train(
        "steps=5", f"max_policy_age={age}", "envs.0.eval_data=null", "optimizer.lr=1e-3", "reward_workers=9"
    )
    assert [max(ages) for ages in calls] == [min(index, age) for index in range(5)]
