import pytest

from skerry.episodes import Draw, Episode, Group, Task
from skerry.errors import UserError
from skerry.run.health import Health


def play(steps):
    """Each step is a list of rewards, where None is a sample on which the reward raised."""
    health, learnt = Health(), False
    for rewards in steps:
        episodes = [
            Episode([], "", False, r, errors={"mine": "raised Boom"})
            if r is None
            else Episode([], "", False, r, {"mine": r})
            for r in rewards
        ]
        changed = len(set(rewards) - {None}) > 1
        learnt |= changed
        health = health.after_rollouts([Group(Draw("env", 0, 0), Task("", {}, ""), episodes)])
        health = health.after_update(changed, learnt, episodes)
    return health


def test_a_first_step_without_a_score_stops_with_the_rewards_own_error():
    with pytest.raises(UserError, match="reward 'mine' raised Boom"):
        play([[None, None]])


def test_failures_above_a_tenth_over_five_steps_stop_the_run():
    tenth = [None, 1, *[0] * 8]
    assert len(play([tenth] * 9).failures) == 5
    with pytest.raises(UserError, match=r"6 of the 50 samples .* reward 'mine' raised Boom"):
        play([tenth] * 4 + [[None, *tenth[:-1]]])


@pytest.mark.parametrize(
    "steps",
    [[[1, 1]] * 10, [[0, 1]] + [[0, 0]] * 10, [[0, 1]] + [[1, 0.9]] * 10 + [[0.5, 0.5]] * 10],
    ids=["never learnt", "one lucky sample", "collapsed"],
)
def test_ten_steps_without_signal_stop_the_run(steps):
    assert play(steps[:-1]).idle_steps == 9
    with pytest.raises(UserError, match="10 steps in a row had no learning signal"):
        play(steps)


def test_a_run_that_has_learnt_its_task_goes_on():
    assert play([[0, 1]] * 5 + [[1, 1]] * 30).idle_steps == 30
