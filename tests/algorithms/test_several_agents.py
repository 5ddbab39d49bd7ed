import asyncio

import pytest
import torch
from tiny import make_module, make_policy, make_trainer, reference_logprobs

from skerry.algorithms.grpo import Grpo
from skerry.algorithms.hierarchical_grpo import HierarchicalGrpo
from skerry.algorithms.objective import Objective
from skerry.algorithms.rae import Rae
from skerry.config.learning import IpoConfig
from skerry.episodes import SAMPLED, TEMPLATE, Draw, Episode, Group, Sample, Task
from skerry.errors import UserError


def finished(algorithm, *traces):
    """Each trace is the play's index, the agent and its reward."""
    episodes = [
        Episode([Sample((0,), [3], [-1.0], 1.0)], "", False, reward, index=index, agent=agent)
        for index, agent, reward in traces
    ]
    asyncio.run(algorithm.group_finished(group := Group(Draw("env", 0, 0), Task("", {}, ""), episodes)))
    return group


def advantages(group):
    return [episode.advantage for episode in group.episodes]


def test_rae_keeps_a_baseline_for_each_role_which_only_trained_groups_move():
    rae = Rae()
    later = finished(rae, (0, "a", 0.0), (0, "b", None))
    finished(rae, (0, "a", 100.0))  # of a step that is still ahead
    first = finished(rae, (0, "a", 1.0), (0, "b/0", -1.0), (1, "a", 1.0), (1, "b/1", 0.0))
    assert rae.checkpoint_state() == {}
    rae.batch_finished([first, later])
    assert advantages(first) == pytest.approx([1, -1, 0.95, 0.05])
    assert advantages(later) == [pytest.approx(-0.0975), None]
    assert rae.checkpoint_state() == pytest.approx({"a": 0.0975 * 0.95, "b": -0.0475})


def test_solvers_are_centred_within_their_episode_and_proposers_across_the_group():
    group = finished(
        HierarchicalGrpo(),
        *[(0, "proposer", 1.0), (0, "solver/0", 1.0), (0, "solver/1", 0.0), (0, "solver/2", None)],
        *[(1, "proposer", 0.0), (1, "solver/0", 0.1), (1, "solver/1", 0.1)],
        (2, "proposer", -0.25),
    )
    assert advantages(group) == [0.75, 0.5, -0.5, None, -0.25, 0, 0, -0.5]


def test_hierarchical_grpo_refuses_other_agents():
    with pytest.raises(UserError, match="has 'first'"):
        finished(HierarchicalGrpo(), (0, "first", 1.0))


def test_the_length_penalty_counts_what_was_written_what_was_read_and_turns():
    merged = Sample((0, 0), [3] * 6, [-1.0] * 6, 1.0, origins=[SAMPLED, *["tool"] * 4, SAMPLED])
    episodes = [
        Episode([merged], "", False, 1.0, turns=2),
        Episode([Sample((0, 0), [3] * 4, [], 1.0)], "", False, 1.0),
    ]
    asyncio.run(Grpo(length_penalty=True).group_finished(Group(Draw("", 0, 0), Task("", {}, ""), episodes)))
    penalties = 0.25 * 2 / 4 + 0.1 + 0.1, 0.25 + 0.1 * 2 / 6 + 0.1 / 2
    assert episodes[0].advantage == pytest.approx((penalties[1] - penalties[0]) / 2)


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_the_gradient_of_a_merged_sample_with_echo_equals_a_plain_reference(architecture):
    origins = [SAMPLED, SAMPLED, TEMPLATE, "tool", "tool", TEMPLATE, SAMPLED]
    prompt, ids, own, echoed = (0, 5, 6), [7, 2, 8, 9, 10, 11, 12], [0, 1, 6], [3, 4]
    module = make_module(architecture)
    tempered, plain = (reference_logprobs(module, prompt, ids, temperature) for temperature in (0.7, 1.0))
    (-0.5 * (tempered[own] - tempered[own].detach()).exp().mean() - 0.1 * plain[echoed].mean()).backward()

    logprobs = [value if place in own else 0.0 for place, value in enumerate(tempered.tolist())]
    sample = Sample(prompt, ids, logprobs, 0.7, origins=origins)
    Episode([sample], "", False).credit(0.5)
    sample.weights["ce"] = [0.1 * (origin == "tool") for origin in origins]
    trainer = make_trainer(make_policy(architecture))
    metrics = trainer.backward([sample], Objective(IpoConfig()).count([sample]))
    assert metrics["mismatch_kl"] < 1e-9
    for ours, theirs in zip(trainer.policy.module.parameters(), module.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-3)
