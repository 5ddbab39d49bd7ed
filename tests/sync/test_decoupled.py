import threading

import pytest
import torch
from islanders import SHAPES, drawn, flat, until

from skerry.storage.location import Location
from skerry.store.islands_status import summarize
from skerry.sync.audit import audit

MODE = {"mode": "decoupled", "fragments": 1, "grace_seconds": 0}
NOTHING = drawn(0, 0.0)


def close(found, expected):
    return torch.allclose(found, expected, atol=1e-5)


def test_pushes_count_by_their_tokens_and_progress_since_a_push_is_kept(sea):
    run = sea(**MODE, quorum=2)
    east, west = run.members
    assert not east.train(drawn(1), tokens=30).must_wait
    east.train(drawn(2))
    west.train(drawn(3), tokens=10)
    assert run.merge().shares == [30, 10]
    assert close(run.weights(), flat(run.start) + 0.75 * flat(drawn(1)) + 0.25 * flat(drawn(3)))
    assert west.wait(1).is_global and torch.equal(flat(west.tensors), run.weights())
    assert not east.wait(1).is_global and close(flat(east.tensors), run.weights() + flat(drawn(2)))


def test_each_change_reaches_the_global_weights_once_whoever_is_merged_first(sea):
    run = sea(**MODE, quorum=1)
    east, west = run.members
    west.train(drawn(1))
    pushes = until(run.syncer.due)
    east.train(drawn(2))
    run.syncer.merge(pushes)
    east.wait(1)
    assert close(flat(east.tensors), run.weights() + flat(drawn(2)))  # its own push is still on its way
    east.train(drawn(3), is_last=True)
    run.merge()
    until(lambda: east.session.sync(None, True).round == 2)
    run.merge()
    assert east.wait(3, is_last=True).is_global and torch.equal(flat(east.tensors), run.weights())
    assert close(run.weights(), flat(run.start) + sum(flat(drawn(seed)) for seed in (1, 2, 3)))


def test_fragments_of_like_size_take_turns(sea):
    run, order = sea(**MODE | {"fragments": 2}, names=["alone"], sync_every=4), []
    (island,) = run.members
    for step in range(1, 9):
        island.train(drawn(step))
        if step % 2 == 0:
            order.append([(push.step, push.fragment, push.tokens) for push in run.merge().pushes])
            island.wait(step // 2)
    assert order == [[(2, 0, 2)], [(4, 1, 4)], [(6, 0, 4)], [(8, 1, 4)]]
    assert [sum(run.info.parts[p].size for p in run.info.parts_of(f)) for f in (0, 1)] == [600, 580]
    assert sorted(name for part in run.info.parts for name in part.shapes) == sorted(SHAPES)
    assert audit(run.store).recomputed == [1, 2, 3, 4]


def test_a_slow_link_holds_nobody_up_and_its_stale_push_counts_for_nothing(sea, monkeypatch):
    run, write, link = sea(**MODE, quorum=1, max_staleness=2), Location.write_bytes, threading.Event()
    east, west = run.members
    monkeypatch.setattr(
        Location, "write_bytes", lambda f, c: ("-west/" in str(f) and link.wait(), write(f, c))
    )
    try:
        assert not west.train(drawn(9)).must_wait
        for number in (1, 2, 3):
            east.train(drawn(number))
            east.wait(run.merge().number)
            assert not west.train(NOTHING).must_wait
    finally:
        link.set()
    before = run.weights()
    assert summarize(run.merge()).too_stale == ["west"] and torch.equal(run.weights(), before)
    west.wait(4)
    assert close(flat(west.tensors), before) and audit(run.store).problem is None


@pytest.mark.parametrize(
    ("settings", "pushers", "is_due"),
    [
        ({}, 1, False),
        ({}, 2, True),
        ({"quorum": 3}, 2, False),
        ({"grace_seconds": 60}, 2, False),
        ({"grace_seconds": 60}, 4, True),
    ],
)
def test_a_round_needs_its_quorum_and_gives_the_others_their_grace(sea, settings, pushers, is_due):
    run = sea(**MODE | settings, names=("a", "b", "c", "d"))
    for island in run.members[:pushers]:
        island.train(drawn(1))
    run.pushed(pushers)
    assert len(run.syncer.due()) == pushers * is_due


@pytest.mark.parametrize(("other_steps", "is_due"), [(1, True), (2, False)])
def test_a_last_push_waits_for_an_island_that_has_kept_up_but_not_for_one_that_is_behind(
    sea, other_steps, is_due
):
    run = sea(**MODE | {"grace_seconds": 60})
    east, west = run.members
    for number in (1, 2):
        for island in (pushers := run.members[: 1 + (number <= other_steps)]):
            island.train(drawn(number))
        run.pushed(len(pushers))
        run.syncer.due()
        run.syncer.merge([run.store.push(id) for id in run.store.inbox()])
        assert not run.syncer.due()
        east.wait(number), west.wait(number)
    east.train(drawn(3), is_last=True)
    run.pushed(1)
    assert len(run.syncer.due()) == is_due


def test_an_island_that_died_is_not_waited_for_and_a_new_one_starts_from_the_newest_weights(sea):
    run = sea(**MODE, quorum=2)
    east, west = run.members
    west.close()
    for number in range(1, 6):
        east.train(drawn(number))
        east.wait(run.merge().number)
    north = run.join("north")
    assert (
        torch.equal(flat(north.tensors), run.weights()) and not (run.store.root / "weights/000000").exists()
    )
    north.train(drawn(6)), east.train(drawn(7))
    assert [push.member for push in run.merge().pushes] == ["east", "north"]


def test_steps_that_are_replayed_are_not_merged_twice(sea, tmp_path):
    run = sea(**MODE, names=["alone"])
    (island,) = run.members
    island.train(drawn(1))
    island.session.save(tmp_path)
    tensors = dict(island.tensors)
    for number in range(1, 6):
        island.wait(run.merge().number)
        if number < 5:
            island.train(drawn(number + 1))
    island.close()
    island = run.join("alone", checkpoint=tmp_path, tensors=tensors)
    island.step = 1
    island.wait(5)
    for number in range(2, 7):
        island.train(drawn(number))
    assert run.merge().pushes[0].step == 6
    assert close(run.weights(), flat(run.start) + sum(flat(drawn(seed)) for seed in range(1, 7)))


def test_an_island_far_behind_the_broadcasts_reads_the_newest_weights(sea, caplog):
    run = sea(**MODE, quorum=1)
    east, west = run.members
    west.session._follower.limit = 0  # as if its link were busy
    for number in range(1, 9):
        east.train(drawn(number))
        east.wait(run.merge().number)
    for file in (run.store.root / "broadcasts").files():
        (run.store.root / "broadcasts" / file).write_bytes(b"never to be read")
    west.wait(8)
    assert torch.equal(flat(west.tensors), run.weights()) and not caplog.text
