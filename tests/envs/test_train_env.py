import asyncio
import json
from pathlib import Path

import psutil
import pytest
from tiny import END_OF_TURN, make_tokenizer, use_reward

from skerry.algorithms.base import Algorithm
from skerry.config.load import load_config
from skerry.envs.evaluation import evaluate_env
from skerry.episodes import Completion, Draw
from skerry.errors import UserError
from skerry.run.plan import Plan


class Scripted:
    def __init__(self, ids):
        self.ids, self.requests = ids, []

    async def generate(self, request):
        self.requests.append(request)
        return Completion(list(self.ids), [-1.0] * len(self.ids), truncated=False)


def make_env(*overrides):
    (env,) = Plan(load_config("config.toml", overrides)).envs.values()
    return env


def within(env, action):
    async def scenario():
        await env.setup()
        try:
            return await action()
        finally:
            await env.aclose()

    return asyncio.run(scenario())


def test_ids_reach_the_trainer_as_sampled_also_odd_splits_and_ids_beyond_the_tokenizer(project):
    a, b, merged = make_tokenizer().convert_tokens_to_ids(["a", "b", "ab"])
    env, client = make_env(), Scripted([a, b, 9999, END_OF_TURN])
    episode = within(env, lambda: env.rollout(Draw(env.name, 0), client, 0)).episodes[0]
    assert env.renderer.encode("ab").count(merged) == 1
    assert (episode.samples[0].completion, episode.text) == (client.ids, "ab")
    assert episode.reward == pytest.approx(2 / 6)


def test_seeds_differ_across_members_draws_envs_and_runs(project):
    client = Scripted([END_OF_TURN])
    for overrides in [[], ["seed=1"], ["envs.0.name=other"]]:
        env = make_env("reward_workers=0", *overrides)
        for number in range(3):
            within(env, lambda env=env, number=number: env.rollout(Draw(env.name, number), client, 0))
    assert len({request.seed for request in client.requests}) == 3 * 3 * 4


def test_each_epoch_holds_every_task_once_in_a_new_order(project):
    env = make_env()
    epochs = [[env.task_for(7 * epoch + index).prompt for index in range(7)] for epoch in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == [f"Say {n}" for n in range(7)]
    assert epochs[0] != epochs[1]
    assert make_env("envs.0.shuffle=false").task_for(9).prompt == "Say 2"


def test_prompts_too_long_are_counted_and_skipped_and_mostly_such_is_an_error(project, caplog):
    def write(lengths):
        Path("train.jsonl").write_text("\n".join(json.dumps({"prompt": "x" * n}) for n in lengths))

    room = 512 - 6 - (len(make_env().renderer.encode("x")) - 1)
    write([5, room, room + 1])
    env = make_env()
    assert ([len(task.prompt) for task in env.tasks], env.too_long["train"]) == ([5, room], 1)
    assert "1 of 3 prompts" in caplog.text
    write([5, 600, 600])
    with pytest.raises(UserError, match=r"2 of 3 prompts .* are too long"):
        make_env()


def test_a_failed_setup_releases_what_it_opened(project):
    class Unreachable(Algorithm):
        closed = False

        async def setup(self):
            await asyncio.sleep(1)
            raise UserError("down")

        async def aclose(self):
            self.closed = True

    env, before = make_env(), psutil.Process().children()
    env.algorithm = Unreachable()
    with pytest.raises(UserError, match="down"):
        asyncio.run(env.setup())
    assert env.algorithm.closed
    assert psutil.Process().children() == before


def test_a_failed_sample_never_raises_an_evaluation(project):
    use_reward("letters = lambda answer: [{'7': 1, '8': 1, '9': -1}[a] for a in answer]")
    env = make_env("envs.0.data=test.jsonl")
    record, _ = within(env, lambda: evaluate_env(env, Scripted([END_OF_TURN]), 0))
    assert (record.reward, record.scored, record.total) == (0, 3, 4)
    assert record.standard_error == pytest.approx((4 / 3) ** 0.5 / 2)


def test_the_trial_before_loading_passes_whole_groups(project):
    use_reward("letters = lambda completions: [1 / (len(completions) - 1)] * 4")
    env = make_env()
    within(env, lambda: asyncio.sleep(0))
    assert [trial.score for trial in env.trials] == [1 / 3]
