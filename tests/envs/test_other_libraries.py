"""reasoning-gym and verifiers, as installed."""

import asyncio
import json
from pathlib import Path

import pytest
from agents import TOKENIZER, Script, call, make_plan, opened, play, spell
from tiny import END_OF_TURN

import skerry
from skerry.config.load import RECIPES
from skerry.config.sources import GymData
from skerry.data.generated import gym_rows
from skerry.episodes import Draw
from skerry.errors import UserError

SUMS = {"reasoning_gym": "chain_sum", "size": 20, "args": {"max_terms": 2}}
TASKSET = """
import verifiers.v1 as vf
from counting_tools import Counting

__all__ = ["Sums"]

class Data(vf.TaskData):
    answer: str

class Sum(vf.Task[Data]):
    @classmethod
    def toolsets(cls, config):
        return [Counting(vf.ToolsetConfig())]

    @vf.reward(weight=0.5)
    async def right(self, trace):
        assert trace.last_reply != "boom"
        return float(trace.last_reply == self.data.answer)

class Sums(vf.Taskset[Sum, vf.TasksetConfig]):
    def load(self):
        return [Sum(Data(prompt=f"What follows {n}?", answer=str(n + 1))) for n in range(3)]
"""
TOOLS = '''
import verifiers.v1 as vf

class Counting(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "count"

    @vf.tool
    def after(self, number: int) -> str:
        """The next number."""
        return str(number + 1)

if __name__ == "__main__":
    Counting.run()
'''


def test_reasoning_gym_scores_with_the_tasks_own_verifier_and_holds_other_tasks_out(project):
    plan = make_plan("", {"data": SUMS, "eval_data": SUMS, "rewards": None})
    env = plan.envs["letters"]
    assert not {task.prompt for task in env.tasks} & {task.prompt for task in env.eval_tasks}
    right = env.tasks[0].columns["answer"]
    lines = iter([f"So <answer>{right}</answer>", right, f"<think><answer>{right}</answer>", "x"])
    assert [episode.reward for episode in play(plan, Script(lambda _: next(lines))).episodes] == [1, 1, 0, 0]


@pytest.mark.parametrize("name", ["countdown", "n_queens", "spiral_matrix", "intermediate_integration"])
def test_a_scorer_that_evaluates_answers_never_runs_the_models_code(project, name):
    rows = gym_rows(GymData(reasoning_gym=name, size=5), "train")
    columns = {key: [row[key] for row in rows] for key in ("entry", "generator")}
    assert skerry.rewards.reasoning_gym([row["answer"] for row in rows], **columns) == [1] * 5
    for code in ("open('ran', 'w').close()", repr("open('ran', 'w').close() or 1")):
        assert max(skerry.rewards.reasoning_gym([code] * 5, **columns)) < 0.1
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [({"reasoning_gym": "chain_sun"}, "nearest are chain_sum"), (SUMS | {"args": {"terms": 2}}, "'terms'")],
)
def test_a_wrong_reasoning_gym_task_is_named(project, data, message):
    with pytest.raises(UserError, match=message):
        make_plan("", {"data": data})


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        # A random model needs partial credit, which this task gives to a text that holds the right digit.
        ("reasoning-gym", {"envs.0.data.reasoning_gym": "letter_counting", "envs.0.data.args": None}),
        ("verifiers", {"groups_per_step": 1, "group_size": 2, "sampling.max_tokens": 100}),
    ],
)
def test_the_recipe_trains_for_two_steps(project, prefect, model, recipe, settings):
    status = skerry.train(recipe, {"model": model, "steps": 2, "envs.0.eval_data": None, **settings})
    assert [record.policy_version for record in status.steps] == [1, 2]
    assert max(record.mismatch_kl for record in status.steps) < 1e-6


@pytest.fixture(scope="module")
def taskset(tmp_path_factory):
    """One folder for all tests, since verifiers imports a taskset by its name."""
    folder = tmp_path_factory.mktemp("taskset")
    (folder / "counting_tools.py").write_text(TOOLS)
    (folder / "counting.py").write_text(TASKSET)
    return {"data": {"taskset": f"{folder}/counting.py:Sums"}, "eval_data": None, "rewards": []}


def test_a_verifiers_episode_with_a_tool_is_one_sample_of_the_sampled_ids(project, taskset):
    answers = iter(["2", "boom"])
    script = Script(f"ab{call('count_after', json.dumps({'number': 1}))}", lambda _: next(answers))
    group = play(make_plan("", taskset, group_size=2), script, task=1)
    lost, won = sorted(group.episodes, key=lambda episode: episode.reward or 0)
    assert (won.reward, won.scores["environment/right"], won.turns, won.ending) == (0.5, 1, 2, "completed")
    (sample,) = won.samples
    assert won.sampled_ids == [*spell(script.lines[0]), END_OF_TURN, *spell("2"), END_OF_TURN]
    assert "<tool_response>\n2\n</tool_response>" in TOKENIZER.decode(sample.ids)
    assert lost.reward is None and "AssertionError" in lost.errors["environment"]


def test_each_agent_of_a_verifiers_env_is_a_trace(project):
    settings = {
        "data": {"taskset": f"{RECIPES}/envs/backwards.py:BackwardsTaskset", "size": 1},
        "environment": {"args": {"id": "best-of-n", "n": 2}},
        "algorithm": {"type": "rae"},
    }
    lines = iter(["123", "a"])
    plan = make_plan("", settings | {"eval_data": None, "rewards": []}, group_size=1)
    (episodes,) = play(plan, Script(lambda _: next(lines))).plays
    assert [(e.agent, e.text, e.reward > 0) for e in episodes] == [
        ("agent/0", "123", False),
        ("agent/1", "a", True),
    ]


def test_the_samplers_own_error_is_not_taken_for_the_episodes(project, taskset):
    class Broken:
        async def generate(self, request):
            raise UserError("out of memory")

    async def scenario():
        async with opened(make_plan("", taskset | {"algorithm": {"type": "rae"}}, group_size=1)) as env:
            await env.rollout(Draw(env.name, 0, 0), Broken(), 0)

    with pytest.raises(UserError, match="out of memory"):
        asyncio.run(scenario())


def test_a_harness_that_runs_the_models_commands_needs_consent(project, taskset):
    with pytest.raises(UserError, match="allow_host_commands"):
        make_plan("", taskset | {"environment": {"args": {"agent": {"harness": {"id": "bash"}}}}})


def test_a_changed_taskset_changes_what_resuming_compares(project, taskset):
    before = make_plan("", taskset).resolve()
    tools = Path(taskset["data"]["taskset"].rpartition(":")[0]).with_name("counting_tools.py")
    tools.write_text(TOOLS + "# edited\n")
    assert [change.partition(":")[0] for change in make_plan("", taskset).resolve().differences(before)] == [
        "envs.0.data"
    ]
