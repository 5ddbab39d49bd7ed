import asyncio
import os
import subprocess
import sys
from contextlib import closing
from itertools import compress
from pathlib import Path

import pytest
import torch
from agents import FORGETFUL, TOKENIZER, Script, make_plan, opened, play
from tiny import count_tokens, make_policy, make_trainer, marked_processes, wait_for

from skerry.config.inference import LocalInferenceConfig
from skerry.config.load import RECIPES
from skerry.config.schema import EvalConfig
from skerry.envs.evaluation import evaluate_env
from skerry.errors import UserError
from skerry.inference.compute import Compute
from skerry.inference.local import LocalEngine

GAMES = RECIPES / "envs" / "games.py"
GAME = """
import random
class Game:
    def __init__(self, step="('Go on.', 0.25, False)"):
        self.source = step
    async def reset(self, task, seed):
        return {"role": "user", "content": f"{seed} {random.random()} {task.prompt}"}
    def step(self, message):
        return eval(self.source)
    async def close(self):
        with open("closed", "a") as file:
            file.write("x")

from skerry.algorithms import Algorithm
class Careless(Algorithm):
    async def group_finished(self, group):
        for sample in group.samples:
            sample.advantages = sample.weights["rl"] = [1.0] * len(sample.completion)
"""


def game(step=None, **settings):
    environment = {"import_path": "mine.py:Game", "args": {"step": step} if step else {}}
    return make_plan(GAME, {"environment": environment, "rewards": [], "max_turns": 3, **settings})


def recipe_game(name, row, **settings):
    Path("train.jsonl").write_text(row)
    return make_plan(
        "", {"environment": f"{GAMES}:{name}", "rewards": [], "eval_data": "train.jsonl", **settings}
    )


def test_step_rewards_add_up_and_add_to_the_functions(project):
    group = play(game(rewards=[{"function": "format_regex", "args": {"pattern": "ab"}}]), Script("ab"))
    assert [(e.reward, e.turns, e.ending) for e in group.episodes] == [(1.75, 3, "max_turns")] * 4
    assert group.episodes[0].scores == {"environment": 0.75, "format_regex": 1}
    assert Path("closed").read_text() == "xxxx"


def test_a_group_shares_its_seed_and_each_episode_draws_its_own_numbers_reproducibly(project):
    first, again = (
        [e.opening[0]["content"].split()[:2] for e in play(game(), Script("")).episodes] for _ in "12"
    )
    assert first == again and [len(set(column)) for column in zip(*first, strict=True)] == [1, 4]


def test_where_the_template_rewrites_history_each_turn_is_a_sample_with_the_same_advantage(project):
    script = Script("hm/ab")
    plan = game("('Go on.', random.random(), False)", **{"renderer_config.chat_template": FORGETFUL})
    episode = play(plan, script).episodes[0]
    prompts = {request.prompt for request in script.requests}
    assert len(episode.samples) == 3 and episode.advantage != 0
    for sample in episode.samples:
        assert sample.ids[: -len("hm/ab") - 1] in prompts
        assert set(compress(sample.advantages, sample.sampled)) == {episode.advantage}
    assert TOKENIZER.decode(episode.samples[2].ids).count("hm") == 1


@pytest.mark.parametrize("template", [True, FORGETFUL])
def test_echo_weighs_the_bodies_of_the_replies_that_were_read(project, template):
    step = "([{'role': 'tool', 'content': 'T'}, {'role': 'user', 'content': 'U'}], 0, False)"

    def echoed(**algorithm):
        plan = game(
            step, algorithm={"type": "echo", **algorithm}, **{"renderer_config.chat_template": template}
        )
        samples = play(plan, Script("hm/ab")).episodes[0].samples
        assert all(not any(compress(s.weights["rl"], s.weights.get("ce", ()))) for s in samples)
        pairs = [p for s in samples for p in zip(s.completion, s.weights.get("ce", ()), strict=False)]
        return [(TOKENIZER.decode(token), weight) for token, weight in pairs if weight]

    assert echoed() == [("T", 0.1)] * 2
    assert echoed(weights={"user": 0.5}) == [("U", 0.5)] * 2


def test_an_algorithm_for_single_turns_cannot_give_a_reply_an_rl_weight(project):
    plan = game(algorithm={"type": "custom", "import_path": "mine.py:Careless"})
    sample = play(plan, Script("ab")).samples[0]
    assert sample.weights["rl"] == list(map(float, sample.sampled)) and not all(sample.sampled)


@pytest.mark.parametrize("on_error", [None, -1.0])
def test_an_environment_that_raises_is_closed_and_never_scores_zero(project, on_error):
    group = play(game("1 / 0", on_error=on_error), Script("ab"))
    assert [episode.reward for episode in group.episodes] == [on_error] * 4
    assert "ZeroDivisionError: division by zero (mine.py line 9)" in group.episodes[0].errors["environment"]
    assert Path("closed").read_text() == "xxxx"


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("'Go on.'", r"step must return \(reply, reward, done\)"),
        ("(7, 0, False)", "neither text nor a message"),
        ("('', float('inf'), True)", "not a finite number"),
    ],
)
def test_a_broken_contract_stops_the_run(project, step, message):
    with pytest.raises(UserError, match=message):
        play(game(step), Script("ab"))


def test_in_self_play_each_agent_sees_only_its_own_conversation(project):
    plan = recipe_game("Nim", '{"prompt": "Nim.", "stones": 5}', algorithm={"type": "rae"})
    group = play(plan, Script(lambda prompt: "1" if "left: 1" in prompt else "2"))
    first, second = group.plays[0]
    assert [(e.agent, e.turns, e.reward, e.advantage) for e in (first, second)] == [
        ("first", 2, 1, 1),
        ("second", 1, -1, -1),
    ]
    assert "left: 3" not in TOKENIZER.decode(first.samples[0].ids)
    assert plan.envs["letters"].state()["algorithm"] == pytest.approx(
        {"first": 1 - 0.95**4, "second": 0.95**4 - 1}
    )


def test_a_proposers_solvers_speak_side_by_side_and_a_play_counts_once_in_evaluation(project):
    plan = recipe_game("ProposeAndSolve", '{"prompt": "Propose."}', algorithm={"type": "hierarchical_grpo"})
    answers = iter("3400" * 99)
    script = Script(lambda prompt: "1 + 2" if "Propose" in prompt else next(answers))

    async def evaluation():
        async with opened(plan) as env:
            return (await evaluate_env(env, script, EvalConfig(), 0))[0]

    record = asyncio.run(evaluation())
    assert (record.reward, record.metrics["pass@1"]) == (pytest.approx((0.75 + 1) / 5), 0)
    assert (record.metrics["agents/proposer/reward"], record.metrics["agents/solver/reward"]) == (0.75, 0.25)
    assert len({request.seed for request in script.requests}) == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"environment": "mine.py:Careless"}, "not a class with `reset` and `step`"),
        ({"environment": {"import_path": "mine.py:Game", "args": {"x": 1}}}, "cannot be made with its args"),
        ({"environment": "mine.py:Game", "tools": ["mine.py:Game"]}, "not both"),
        ({"environment": "mine.py:Game", "algorithm": {"type": "opsd"}}, "cannot have several turns"),
        ({"max_turns": 3}, "max_turns means nothing without"),
        ({"algorithm": {"type": "echo"}}, "echo learns to predict replies"),
        ({"algorithm": {"type": "hierarchical_grpo"}}, "a proposer and solvers"),
    ],
)
def test_what_cannot_work_is_refused(project, settings, message):
    with pytest.raises(UserError, match=message):
        make_plan(GAME, settings)


@pytest.mark.parametrize("sampling", [{"temperature": 0.6}, {"temperature": 1.3, "top_p": 0.8}])
def test_merged_samples_have_a_ratio_of_one_and_a_gradient_that_no_split_changes(project, sampling):
    plan = game("('Go on.', random.random(), False)", sampling=sampling)
    with closing(Compute()) as compute:
        policy = make_policy(stop_ids=plan.model.stop_ids)
        samples = play(plan, LocalEngine(policy, LocalInferenceConfig(), compute)).samples
    gradients = []
    for tokens in (4096, 1):
        trainer = make_trainer(make_policy(), micro_batch_tokens=tokens)
        assert trainer.backward(samples, count_tokens(samples))["mismatch_kl"] < 1e-9
        gradients.append([parameter.grad for parameter in trainer.policy.module.parameters()])
    assert count_tokens(samples) == {"rl": sum(sum(sample.sampled) for sample in samples)}
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_no_episode_outlives_a_driver_that_is_killed(project):
    Path("mine.py").write_text(GAME)
    driver = """
from agents import Script, play
from skerry.config.load import load_config
from skerry.run.plan import Plan
step = "[open('hanging', 'w'), __import__('time').sleep(999)]"
environment = {"import_path": "mine.py:Game", "args": {"step": step}}
config = load_config("config.toml", {"envs.0.environment": environment, "envs.0.rewards": []})
play(Plan(config), Script("ab"))
"""
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    with subprocess.Popen(
        [sys.executable, "-c", driver], env=os.environ | {"TEST_MARKER": str(project), "PYTHONPATH": path}
    ) as process:
        try:
            wait_for(Path("hanging").exists, 120)
            assert len(marked_processes(str(project))) >= 3
        finally:
            process.kill()
    wait_for(lambda: not marked_processes(str(project)))


def test_a_game_may_end_before_an_agents_first_turn(project, caplog):
    source = (
        "class Forfeit:\n"
        "    def reset(self, task): return {'a': task.prompt}\n"
        "    def step(self, messages): return None, {'a': -1, 'b': 1}, True"
    )
    group = play(make_plan(source, {"environment": "mine.py:Forfeit", "rewards": []}), Script("no move"))
    assert [(episode.agent, episode.reward) for episode in group.episodes] == [("a", -1)] * 4
    assert caplog.text.count("rewards 'b', who has had no message") == 1
