import asyncio

import numpy as np
import pytest

from skerry.algorithms.echo import Echo
from skerry.algorithms.grpo import Grpo
from skerry.algorithms.max_rl import MaxRl
from skerry.algorithms.rloo import Rloo
from skerry.envs.filters import zero_advantage
from skerry.episodes import Draw, Episode, Group, Sample, Task
from skerry.errors import UserError

R = np.array([1.0, 0.0, 0.25, 3.0])
LENGTHS = np.array([2, 8, 4, 5])
PENALISED = R - R.mean() * (0.25 * LENGTHS / 8 + 0.1 + 0.1)
ALL = [Grpo(), Grpo(scale="group"), Grpo(scale="batch"), Rloo(), MaxRl(), Echo()]


def name_of(algorithm):
    return type(algorithm).__name__


def credited(algorithm, *batch, lengths=None):
    groups = []
    for rewards in batch:
        samples = [Sample((0,), [3] * n, [-1.0] * n, 1.0) for n in lengths or [2] * len(rewards)]
        episodes = [
            Episode([sample], "", False, reward) for sample, reward in zip(samples, rewards, strict=True)
        ]
        groups.append(Group(Draw("env", 0, 0), Task("", {}, ""), episodes))
        asyncio.run(algorithm.group_finished(groups[-1]))
    algorithm.batch_finished(groups)
    return groups[0]


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        (Grpo(), R - R.mean()),
        (Grpo(scale="group"), (R - R.mean()) / (R.std(ddof=1) + 1e-4)),
        (Grpo(scale="batch"), (R - R.mean()) / (np.std([*R, 2, 2, 2, 2], ddof=1) + 1e-4)),
        (Grpo(length_penalty=True), PENALISED - PENALISED.mean()),
        (Rloo(), [R[i] - np.delete(R, i).mean() for i in range(4)]),
        (MaxRl(), R / R.mean() - 1),
    ],
)
def test_advantages_equal_the_formula_on_every_token(algorithm, expected):
    group = credited(algorithm, R.tolist(), [2.0] * 4, lengths=LENGTHS.tolist())
    for sample, advantage, length in zip(group.samples, expected, LENGTHS, strict=True):
        assert sample.advantages == pytest.approx([advantage] * length)
        assert sample.weights == {"rl": [1] * length}


def test_none_is_left_out_and_is_not_a_zero():
    samples = credited(Grpo(), [1.0, None, 0.0]).samples
    assert [sample.advantages for sample in samples] == [[0.5, 0.5], None, [-0.5, -0.5]]
    assert samples[1].weights == {}


@pytest.mark.parametrize("algorithm", ALL, ids=name_of)
def test_equal_rewards_give_exactly_zero_and_are_skipped(algorithm):
    for rewards in [*([r] * g for r in (0.0, 0.1, 0.35) for g in range(2, 17)), [0.1 + 0.2, 0.3]]:
        group = credited(algorithm, rewards)
        assert [episode.advantage for episode in group.episodes] == [0.0] * len(rewards)
        assert zero_advantage(group) == "skip"


@pytest.mark.parametrize("algorithm", ALL, ids=name_of)
def test_each_group_sums_to_zero_however_many_were_scored(algorithm):
    for rewards in [R.tolist(), [5.0, None, 6.0, 9.0], [None, 7.0, None, None], [None] * 4]:
        scored = credited(algorithm, rewards, [0.0, 50.0]).scored
        assert sum(episode.advantage for episode, _ in scored) == pytest.approx(0, abs=1e-12)


def test_max_rl_refuses_a_negative_reward():
    with pytest.raises(UserError, match="gave -1"):
        credited(MaxRl(), [1.0, -1.0])


def test_a_group_with_another_loss_term_is_kept():
    group = credited(Grpo(), [1.0, 1.0])
    group.samples[0].weights["ce"] = [0.0, 0.1]
    assert zero_advantage(group) == "keep"
