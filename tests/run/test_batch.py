from dataclasses import replace

import pytest

from skerry.config.load import load_config
from skerry.episodes import Group, Task
from skerry.errors import UserError
from skerry.run.batch import Batch
from skerry.run.draws import Drawer


def fill(verdict, *overrides):
    def check(group):
        return verdict(group.draw)

    check.name = "mine"
    config = load_config("config.toml", overrides)
    drawer = Drawer(config, {"letters": 7}, {})
    batch = Batch(config, [drawer.draw() for _ in range(3)], drawer, {"letters": [check]})
    while batch.pending:
        batch.admit({draw: Group(draw, Task("", {}, ""), []) for draw in reversed(batch.pending)})
    return batch, drawer


def summary(filled):
    batch, drawer = filled
    return [group.draw.number for group in batch.kept], len(batch.counted), drawer.draw().number


def test_a_skipped_group_is_counted_but_not_trained(project):
    assert summary(fill(lambda draw: "skip" if draw.number == 1 else "keep")) == ([0, 2], 3, 3)


@pytest.mark.parametrize(("verdict", "overrides"), [("replace", []), ("skip", ["refill=true"])])
def test_a_replaced_group_gives_way_to_a_new_task(project, verdict, overrides):
    assert summary(fill(lambda d: verdict if d.number in (1, 3) else "keep", *overrides)) == ([0, 2, 4], 3, 5)


def test_refilling_is_bounded(project):
    assert summary(fill(lambda draw: "replace", "refill_slots=4")) == ([], 3, 7)


def test_a_retry_takes_the_same_task_and_moves_no_cursor(project):
    batch = fill(lambda draw: "retry" if (draw.number, draw.retry) == (1, 0) else "keep")
    assert summary(batch) == ([0, 2, 1], 3, 3)
    assert batch[0].kept[-1].draw == replace(batch[0].groups[1].draw, retry=1)


def test_more_retries_than_slots_is_terminal(project):
    with pytest.raises(UserError, match=r"filter 'mine' .* retry_slots = 1"):
        fill(lambda draw: "retry" if draw.number == 1 else "keep")
