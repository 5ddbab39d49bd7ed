from collections import Counter
from itertools import cycle

from hypothesis import given
from hypothesis import strategies as st
from properties import config_values, seeded

from skerry.config.schema import Config
from skerry.envs.terminal import RetriesUsedUp
from skerry.episodes import Episode, Group, Task
from skerry.run.batch import Batch
from skerry.run.draws import Cursor, Drawer

TASK = Task("", {}, "")


@st.composite
def runs(draw, pool=False, **settings):
    """A config with up to three envs, and their numbers of tasks."""
    env = {
        "ratio": st.floats(0.1, 10),
        "shuffle": st.booleans(),
        "difficulty_pool": st.sampled_from([False, pool]),
    }
    envs = draw(st.lists(st.fixed_dictionaries(env), min_size=1, max_size=3))
    chosen = draw(st.fixed_dictionaries({"seed": st.integers(0, 99)} | settings))
    config = Config.model_validate(config_values(envs, **chosen))
    return config, {env.name: draw(st.integers(1, 9)) for env in config.envs}


@seeded(100)
@given(run=runs(), count=st.integers(1, 80))
def test_envs_get_their_shares_and_no_task_comes_again_before_all_have_come(run, count):
    (config, sizes), drawer = run, Drawer(*run, {})
    draws, total = [drawer.draw() for _ in range(count)], sum(env.ratio for env in config.envs)
    for env in config.envs:
        own, size = [draw for draw in draws if draw.env == env.name], sizes[env.name]
        assert [draw.number for draw in own] == list(range(len(own)))
        assert abs(len(own) - count * env.ratio / total) < 2
        for start in range(0, len(own), size):
            epoch = [draw.task for draw in own[start : start + size]]
            assert len(set(epoch)) == len(epoch) and set(epoch) <= set(range(size))


@seeded(100)
@given(run=runs(pool=True), steps=st.lists(st.lists(st.floats(0, 1), max_size=6), max_size=6))
def test_restarting_after_every_step_changes_no_draw(run, steps):
    unbroken, stored = Drawer(*run, {}), {}
    for rewards in steps:
        restarted = Drawer(*run, {name: Cursor.model_validate_json(text) for name, text in stored.items()})
        draws = [unbroken.draw() for _ in rewards]
        assert [restarted.draw() for _ in rewards] == draws
        groups = [Group(d, TASK, [Episode([], "", False, r)]) for d, r in zip(draws, rewards, strict=True)]
        unbroken.observe(groups)
        restarted.observe(groups)
        stored = {name: cursor.model_dump_json() for name, cursor in restarted.snapshot().items()}


@seeded(200)
@given(
    run=runs(
        groups_per_step=st.integers(1, 6),
        refill=st.booleans(),
        refill_slots=st.integers(0, 8),
        retry_slots=st.integers(0, 8),
    ),
    script=st.lists(st.sampled_from(["keep", "skip", "replace", "retry"]), min_size=1, max_size=12),
)
def test_whatever_a_filter_says_each_place_in_a_batch_is_counted_once(run, script):
    (config, sizes), drawer, verdicts, said = run, Drawer(*run, {}), cycle(script), {}

    def check(group):
        assert group.draw not in said
        return said.setdefault(group.draw, next(verdicts))

    check.name = "scripted"
    first = [drawer.draw() for _ in range(config.groups_per_step)]
    batch = Batch(config, first, drawer, {name: [check] for name in sizes})
    try:
        while batch.pending:
            batch.admit({draw: Group(draw, TASK, []) for draw in batch.pending})
    except RetriesUsedUp:
        assert Counter(said.values())["retry"] == config.retry_slots + 1
        return
    assert [group.draw for group in batch.groups] == list(said)
    assert [group.draw for group in batch.kept] == [draw for draw in said if said[draw] == "keep"]
    assert Counter(group.draw.env for group in batch.counted) == Counter(draw.env for draw in first)
    assert len({(group.draw.env, group.draw.number) for group in batch.counted}) == len(first)
    drawn = [(name, number) for name, cursor in drawer.snapshot().items() for number in range(cursor.drawn)]
    assert sorted((draw.env, draw.number) for draw in said if not draw.retry) == drawn
    assert len(drawn) <= len(first) + config.refill_slots
    assert len(said) - len(drawn) == Counter(said.values())["retry"] <= config.retry_slots
