import asyncio

import pytest

from skerry.algorithms.grpo import Grpo
from skerry.envs.filters import zero_advantage
from skerry.episodes import Draw, Episode, Group, Sample, Task


def credited(rewards):
    episodes = [Episode([Sample((0,), [3, 1], [-1.0, -1.0], 1.0)], "", False, reward) for reward in rewards]
    group = Group(Draw("env", 0), Task("", {}, ""), episodes)
    asyncio.run(Grpo().group_finished(group))
    return group


def test_none_is_left_out_and_is_not_a_zero():
    samples = credited([1.0, None, 0.0]).samples
    assert [sample.advantages for sample in samples] == [[0.5, 0.5], None, [-0.5, -0.5]]
    assert [sample.weights for sample in samples] == [{"rl": [1, 1]}, {}, {"rl": [1, 1]}]


@pytest.mark.parametrize("rewards", [*([r] * g for r in (0.1, 0.35) for g in range(2, 17)), [0.1 + 0.2, 0.3]])
def test_equal_rewards_give_exactly_zero_and_are_skipped(rewards):
    group = credited(rewards)
    assert [episode.advantage for episode in group.episodes] == [0.0] * len(rewards)
    assert zero_advantage(group) == "skip"


@pytest.mark.parametrize("rewards", [[1.0, 0.0, 0.25, 3.0], [5.0, None, 6.0, 9.0], [None, 7.0, None, None]])
def test_each_group_sums_to_zero_however_many_were_scored(rewards):
    assert sum(episode.advantage for episode, _ in credited(rewards).scored) == pytest.approx(0, abs=1e-12)


def test_a_group_with_another_loss_term_is_kept():
    group = credited([1.0, 1.0])
    group.samples[0].weights["ce"] = [0.0, 0.1]
    assert zero_advantage(group) == "keep"
