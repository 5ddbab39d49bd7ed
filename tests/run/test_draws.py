from collections import Counter

import pytest

from skerry.config.load import load_config
from skerry.episodes import Draw, Episode, Group, Task
from skerry.run.draws import Drawer


def make_drawer(cursors=None, **overrides):
    config = load_config("config.toml", overrides)
    return Drawer(config, {env.name: 7 for env in config.envs}, cursors or {})


def test_each_epoch_holds_every_task_once_in_a_new_order(project):
    drawer, in_order = make_drawer(), make_drawer(**{"envs.0.shuffle": False})
    epochs = [[drawer.draw().task for _ in range(7)] for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(7))
    assert epochs[0] != epochs[1]
    assert [in_order.draw().task for _ in range(9)] == [*range(7), 0, 1]


def test_envs_mix_by_ratio_also_across_restarts(project):
    envs = [
        {"name": n, "ratio": r, "data": "train.jsonl", "rewards": ["similarity"]}
        for n, r in [("a", 4), ("b", 1)]
    ]
    cursors, draws = {}, []
    for _ in range(5):
        drawer = make_drawer(cursors, envs=envs)
        draws += [drawer.draw() for _ in range(3)]
        cursors = drawer.snapshot()
    assert Counter(draw.env for draw in draws) == {"a": 12, "b": 3}
    assert [draw.number for draw in draws if draw.env == "b"] == [0, 1, 2]


def test_the_difficulty_pool_draws_too_hard_and_too_easy_tasks_a_fifth_as_often(project):
    drawer = make_drawer(**{"envs.0.difficulty_pool": True})
    for task, reward in [(0, 0.25), (1, 0.76), (2, 0.75), (3, 0.0), (3, 0.26)]:
        drawer.observe([Group(Draw("letters", 0, task), Task("", {}, ""), [Episode([], "", False, reward)])])
    counts = Counter(drawer.draw().task for _ in range(10_800))
    assert [counts[task] for task in range(7)] == pytest.approx([400] * 2 + [2000] * 5, rel=0.15)
