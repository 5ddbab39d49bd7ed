from collections import Counter

import pytest

from skerry.config.load import load_config
from skerry.episodes import Draw, Episode, Group, Sample, Task
from skerry.errors import UserError
from skerry.run.batch import Batch


def fill(verdict, *overrides):
    def check(group):
        return verdict(group.draw)

    check.name = "mine"
    batch = Batch(load_config("config.toml", overrides), {}, {"letters": [check]})
    while batch.pending:
        episode = Episode([Sample((0,), [1], [0.0], 1.0)], "", False)
        batch.admit({draw: Group(draw, Task("", {}, ""), [episode]) for draw in reversed(batch.pending)})
    return batch


def summary(batch):
    return (
        [group.draw.number for group in batch.kept],
        len(batch.counted_samples),
        batch.cursors["letters"].drawn,
    )


def test_a_skipped_group_is_counted_but_not_trained(project):
    assert summary(fill(lambda draw: "skip" if draw.number == 1 else "keep")) == ([0, 2], 3, 3)


@pytest.mark.parametrize(("verdict", "overrides"), [("replace", []), ("skip", ["refill=true"])])
def test_a_replaced_group_gives_way_to_a_new_task(project, verdict, overrides):
    assert summary(fill(lambda d: verdict if d.number in (1, 3) else "keep", *overrides)) == ([0, 2, 4], 3, 5)


def test_refilling_is_bounded(project):
    assert summary(fill(lambda draw: "replace", "refill_slots=4")) == ([], 3, 7)


def test_a_retry_takes_the_same_task_and_moves_no_cursor(project):
    batch = fill(lambda draw: "retry" if draw == Draw("letters", 1) else "keep")
    assert summary(batch) == ([0, 2, 1], 3, 3)
    assert batch.kept[-1].draw.retry == 1


def test_more_retries_than_slots_is_terminal(project):
    with pytest.raises(UserError, match=r"filter 'mine' .* retry_slots = 1"):
        fill(lambda draw: "retry" if draw.number == 1 else "keep")


def test_envs_mix_by_ratio_across_steps(project):
    envs = [
        {"name": n, "ratio": r, "data": "train.jsonl", "rewards": ["similarity"]}
        for n, r in [("a", 4), ("b", 1)]
    ]
    config, cursors, draws = load_config("config.toml", {"envs": envs}), {}, []
    for _ in range(5):
        batch = Batch(config, cursors, {})
        cursors, draws = batch.cursors, draws + batch.pending
    assert Counter(draw.env for draw in draws) == {"a": 12, "b": 3}
    assert [draw.number for draw in draws if draw.env == "b"] == [0, 1, 2]
