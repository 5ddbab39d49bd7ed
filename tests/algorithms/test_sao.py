import asyncio
from math import erf, sqrt

import pytest
import torch
from tiny import count_tokens, make_module, make_policy, make_requests, make_samples

import skerry
from skerry.algorithms.objective import Objective
from skerry.algorithms.sao import Sao
from skerry.config.learning import CriticConfig, SaoLossConfig
from skerry.config.load import load_config
from skerry.config.schema import OptimizerConfig, TrainerConfig
from skerry.episodes import SAMPLED, Draw, Episode, Group, Sample, Task
from skerry.trainer.trainer import Trainer

SAO = ["envs.0.algorithm.type=sao", "group_size=null", "groups_per_step=6"]


def group(samples, reward):
    return Group(Draw("env", 0, 0), Task("", {}, ""), [Episode(samples, "", False, reward)])


def test_advantages_equal_the_sum_of_discounted_errors_over_generated_tokens():
    origins = [SAMPLED, SAMPLED, "tool", "tool", SAMPLED]
    samples = [Sample((0,), [3] * 5, [], 1.0, origins=origins), Sample((0,), [3] * 2, [], 1.0)]
    algorithm, played = Sao(CriticConfig()), group(samples, 0.9)
    asyncio.run(algorithm.group_finished(played))
    samples[0].values, samples[1].values = [0.1, 0.5, 77, 77, 0.3], [0.8, 0.2]
    algorithm.values_estimated([played])

    values, rewards, decay = [0.1, 0.5, 0.3, 0.8, 0.2, 0], [0, 0, 0, 0, 0.9], 1 - 1 / 7.5
    errors = [rewards[t] + values[t + 1] - values[t] for t in range(5)]
    a = [sum(decay**k * error for k, error in enumerate(errors[t:])) for t in range(5)]
    assert samples[0].advantages + samples[1].advantages == pytest.approx([*a[:2], 0, 0, *a[2:]])
    assert samples[0].weights == {"rl": [1, 1, 0, 0, 1]} and samples[1].outcome == 0.9


def test_a_reward_outside_the_range_is_an_error():
    with pytest.raises(
        skerry.UserError, match=r"reward of -0.5, outside sao's critic.reward_range = \[0, 1\]"
    ):
        asyncio.run(Sao(CriticConfig()).group_finished(group([], -0.5)))


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_the_critic_equals_a_plain_one_that_takes_two_steps_at_five_times_the_rate(architecture):
    def load():
        return make_policy(architecture, vocab_size=13)

    settings, low, width = CriticConfig(reward_range=(-1, 1)), -1, 2 / 51
    config, objective = TrainerConfig(micro_batch_tokens=40), Objective(SaoLossConfig())
    trainer = Trainer(load(), config, OptimizerConfig(eps=1e-4), objective, 0, None, load, settings)
    samples = make_samples(trainer.policy, make_requests())
    for index, sample in enumerate(samples):
        sample.outcome = index % 5 / 2 - 1
    assert trainer.values(samples)[0] == pytest.approx([0] * len(samples[0].completion), abs=1e-6)
    trainer.step(samples, count_tokens(samples), 1e-3)

    body = make_module(architecture, vocab_size=13).base_model
    head = torch.nn.Linear(32, 51)
    trained = [torch.nn.init.zeros_(p) for p in head.parameters()]
    trained += [p for name, p in body.named_parameters() if "self_att" not in name]
    optimizer = torch.optim.AdamW(trained, lr=5e-3, eps=1e-4, weight_decay=0.01)

    def logits(sample):
        return head(body(torch.tensor([sample.ids])).last_hidden_state[0, len(sample.prompt) - 1 : -1])

    def target(reward):
        below = torch.tensor([erf((low + k * width - reward) / (0.75 * width * sqrt(2))) for k in range(52)])
        return below.diff() / (below[-1] - below[0])

    for _ in range(2):
        optimizer.zero_grad()
        torch.cat([-logits(s).log_softmax(-1) @ target(s.outcome) for s in samples]).mean().backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
    centres = low + width * (torch.arange(51) + 0.5)
    for sample, values in zip(samples, trainer.values(samples), strict=True):
        assert values == pytest.approx((logits(sample).softmax(-1) @ centres).tolist(), abs=1e-5)
        assert max(map(abs, values)) > 1e-4


def test_sao_has_its_own_defaults_and_one_critic(project):
    config = load_config("config.toml", SAO)
    assert (config.group_size, config.loss) == (1, SaoLossConfig())
    env = config.envs[0].model_dump(exclude_unset=True)
    other = env | {"name": "other", "algorithm": {"type": "sao", "critic": {"bins": 3}}}
    with pytest.raises(skerry.UserError, match="a run has one critic"):
        load_config("config.toml", {"envs": [env, other]})


def test_a_run_resumes_exactly_with_its_critic_and_a_fork_may_start_a_new_one(project, prefect):
    whole = skerry.train("config.toml", SAO)
    skerry.train("config.toml", [*SAO, "name=halves", "steps=2"])
    assert skerry.train("config.toml", [*SAO, "name=halves"]).weights_sha256 == whole.weights_sha256
    losses = [record.metrics["critic/loss"] for record in whole.steps]
    assert losses[0] == pytest.approx(3.9318, abs=1e-3) and losses[-1] < losses[0]  # from log(51)
    origin = skerry.train("config.toml", ["name=grpo", "steps=1"])
    fork = skerry.train("config.toml", [*SAO, "name=fork", "steps=2"], fork=origin.run)
    wider = [*SAO, "name=wider", "steps=5", "envs.0.algorithm.critic.reward_range=[0, 2]"]
    for status in (fork, skerry.train("config.toml", wider, fork=whole.run)):
        assert status.steps[0].metrics["critic/loss"] == pytest.approx(losses[0])
