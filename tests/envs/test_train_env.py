import asyncio
import json
from pathlib import Path
from statistics import stdev

import psutil
import pytest
from tiny import END_OF_TURN, make_tokenizer, use_reward

from skerry.algorithms.base import Algorithm
from skerry.config.load import load_config
from skerry.config.schema import EvalConfig, TrainerConfig
from skerry.envs.evaluation import evaluate_env
from skerry.episodes import Completion, Draw
from skerry.errors import UserError
from skerry.inference.compute import Compute
from skerry.inference.frozen_host import LocalFrozenHost
from skerry.run.plan import Plan

HI = {"role": "user", "content": "Hi"}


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
        await env.setup(LocalFrozenHost(TrainerConfig(), Compute()))
        try:
            return await action()
        finally:
            await env.aclose()

    return asyncio.run(scenario())


def test_ids_reach_the_trainer_as_sampled_also_odd_splits_and_ids_beyond_the_tokenizer(project):
    a, b, merged = make_tokenizer().convert_tokens_to_ids(["a", "b", "ab"])
    env, client = make_env(), Scripted([a, b, 9999, END_OF_TURN])
    episode = within(env, lambda: env.rollout(Draw(env.name, 0, 0), client, 0)).episodes[0]
    assert env.renderer.encode("ab").count(merged) == 1
    assert (episode.samples[0].completion, episode.text) == (client.ids, "ab")
    assert episode.reward == pytest.approx(2 / 6)


def test_seeds_differ_across_members_draws_envs_and_runs(project):
    client = Scripted([END_OF_TURN])
    for overrides in [[], ["seed=1"], ["envs.0.name=other"]]:
        env = make_env("reward_workers=0", *overrides)
        for number in range(3):
            within(env, lambda env=env, number=number: env.rollout(Draw(env.name, number, 0), client, 0))
    assert len({request.seed for request in client.requests}) == 3 * 3 * 4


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

        async def setup(self, env):
            await asyncio.sleep(1)
            raise UserError("down")

        async def aclose(self):
            self.closed = True

    env, before = make_env(), psutil.Process().children()
    env.algorithm = Unreachable()
    with pytest.raises(UserError, match="down"):
        asyncio.run(env.setup(LocalFrozenHost(TrainerConfig(), Compute())))
    assert env.algorithm.closed
    assert psutil.Process().children() == before


def test_a_failed_sample_never_raises_an_evaluation(project):
    use_reward("letters = lambda answer: [{'7': 1, '8': 1, '9': -1}[a] for a in answer]")
    env = make_env("envs.0.data=test.jsonl")
    record, _ = within(env, lambda: evaluate_env(env, Scripted([END_OF_TURN]), EvalConfig(), 0))
    assert (record.reward, record.scored, record.total) == (0, 3, 4)
    assert record.standard_error == pytest.approx((4 / 3) ** 0.5 / 2)


def test_the_trial_before_loading_passes_whole_groups(project):
    use_reward("letters = lambda completions: [1 / (len(completions) - 1)] * 4")
    env = make_env()
    within(env, lambda: asyncio.sleep(0))
    assert [trial.score for trial in env.trials] == [1 / 3]


def test_avg_at_n_and_pass_at_k(project):
    use_reward("letters = lambda answer: [float(index < int(a) - 7) for index, a in enumerate(answer)]")
    env, config = make_env("eval.samples=4", "eval.temperature=1"), EvalConfig(samples=4, temperature=1)
    client = Scripted([END_OF_TURN])
    record, _ = within(env, lambda: evaluate_env(env, client, config, 0))
    assert len({request.seed for request in client.requests}) == record.total == 16
    found = [record.metrics[name] for name in ("avg@4", "pass@1", "pass@2", "pass@4")]
    assert found == pytest.approx([6 / 16, 6 / 16, (0 + 3 / 6 + 5 / 6 + 1) / 4, 3 / 4])
    assert record.standard_error == pytest.approx(stdev([0, 0.25, 0.5, 0.75]) / 2)


@pytest.mark.parametrize(
    ("row", "overrides"),
    [
        ({"prompt": "Hi", "Completion": "ab"}, []),
        ({"prompt": [HI], "completion": [{"role": "assistant", "content": "ab"}]}, []),
        ({"messages": [HI, {"role": "assistant", "content": "ab"}]}, ["envs.0.prompt_column=messages"]),
    ],
)
def test_sft_learns_a_files_own_completion_and_its_end(project, row, overrides):
    Path("train.jsonl").write_text(json.dumps(row))
    env = make_env("envs.0.algorithm.type=sft", "envs.0.eval_data=null", "envs.0.rewards=[]", *overrides)
    (sample,) = within(env, lambda: env.rollout(Draw(env.name, 0, 0), None, 0)).samples
    assert make_tokenizer().decode(sample.ids) == "<s>user: Hi<|end|>assistant:ab<|end|>"
    assert (sample.weights, sample.policy_version, env.uses_live_policy) == ({"ce": [1, 1]}, None, False)


def test_opsd_scores_the_sampled_ids_with_the_demonstration_in_front(project):
    class Scoring(Scripted):
        async def score(self, prompt, completion):
            self.scored = make_tokenizer().decode(prompt), completion
            return [-3.0] * len(completion)

    settings = "{type = 'opsd', demonstration_column = 'Answer', template = 'Hint: {demonstration}'}"
    env, client = make_env(f"envs.0.algorithm={settings}"), Scoring([7, END_OF_TURN])
    sample = within(env, lambda: env.rollout(Draw(env.name, 0, 2), client, 0)).samples[0]
    assert client.scored == ("<s>system: Hint: 2<|end|>user: Say 2<|end|>assistant:", client.ids)
    assert (sample.ref_logprobs, sample.weights) == ([-3, -3], {"ref_kl": [1, 1]})


@pytest.mark.parametrize(
    ("overrides", "verdict"),
    [
        ([], "skip"),
        (["loss.kl_beta=0.1"], "keep"),
        (["loss.kl_tau=0.1"], "skip"),
        (["loss.kl_tau=0.1", "max_policy_age=1"], "keep"),
        (["envs.0.filters=['truncated']"], "keep"),
        (["envs.0.filters=[{function = 'reward_range', args = {low = 0.1}}]"], "skip"),
        (["envs.0.filters=[{function = 'reward_range', args = {high = 0.1}}]"], "keep"),
    ],
)
def test_filters_on_a_finished_group_of_zero_rewards(project, overrides, verdict):
    env = make_env("reward_workers=0", *overrides)
    group = within(env, lambda: env.rollout(Draw(env.name, 0, 0), Scripted([END_OF_TURN]), 0))
    assert env.filters[0](group) == verdict
