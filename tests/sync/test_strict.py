from itertools import count
from pathlib import Path

import pytest
import torch
from islanders import drawn, flat, until

from skerry.errors import UserError
from skerry.storage.location import Location
from skerry.storage.seals import sealed
from skerry.store.islands_store import new_push_id, write_part
from skerry.store.rounds import Member
from skerry.sync.audit import audit
from skerry.sync.syncer import Syncer
from skerry.sync.wire import encode

LOSSY = {"wire": "compressed", "outer": {"lr": 0.7, "momentum": 0.9}}


def changes(round, islands=2):
    return [drawn(100 * round + island, 0.01) for island in range(islands)]


def test_after_each_round_all_islands_hold_the_mean(sea, root):
    run = sea(root, names=("a", "b", "c"))
    assert all(torch.equal(flat(island.tensors), flat(run.start)) for island in run.members)
    for number in range(1, 4):
        trained = [flat(i.tensors) + flat(c) for i, c in zip(run.members, changes(number, 3), strict=True)]
        run.round(changes(number, 3))
        assert all(torch.equal(flat(island.tensors), run.weights()) for island in run.members)
        assert torch.allclose(
            run.weights().double(), torch.stack(trained).double().mean(0), rtol=2e-7, atol=1e-8
        )


def test_sixteen_islands_meet_over_s3(sea, bucket, monkeypatch):
    monkeypatch.setattr("skerry.storage.locks.LEASE_SECONDS", 60)
    run = sea(bucket / "run", names=[f"island-{number}" for number in range(16)])
    assert len(run.round(changes(1, 16)).pushes) == 16
    assert all(torch.equal(flat(island.tensors), run.weights()) for island in run.members)
    mean = torch.stack(list(map(flat, changes(1, 16)))).mean(0)
    assert torch.allclose(run.weights(), flat(run.start) + mean, atol=1e-6)


def test_the_outer_optimizer_is_nesterovs(sea):
    run = sea(outer=LOSSY["outer"])
    reference = flat(run.start).requires_grad_()
    optimizer = torch.optim.SGD([reference], lr=0.7, momentum=0.9, nesterov=True)
    for number in range(1, 5):
        run.round(changes(number))
        reference.grad = -sum(map(flat, changes(number))) / 2
        optimizer.step()
        assert torch.allclose(run.weights(), reference, atol=2e-6)


@pytest.mark.parametrize(("wire", "tolerance"), [("bfloat16", 0.002), ("compressed", 0.15)])
def test_a_lossy_format_keeps_the_islands_identical_and_near_the_exact_sum(sea, wire, tolerance):
    run, moved = sea(wire=wire), 0
    for number in range(1, 25):
        run.round(changes(number))
        moved += sum(map(flat, changes(number))) / 2
        assert all(torch.equal(flat(island.tensors), run.weights()) for island in run.members)
    assert 0 < (run.weights() - flat(run.start) - moved).norm() < tolerance * moved.norm()


def test_islands_push_every_sync_every_steps_and_at_the_last(sea):
    run, waited = sea(names=["alone"], sync_every=3), []
    (island,) = run.members
    for step in range(1, 8):
        if island.train(drawn(step), is_last=step == 7).must_wait:
            waited.append(run.merge().pushes[0].step)
            assert island.wait().is_global
    assert waited == [3, 6, 7]


def forge(run, genuine, values=None, **fields):
    """A well-formed push that comes before the genuine one."""
    id = new_push_id(fields.get("member", genuine.member), genuine.step, genuine.fragment)
    files = {
        part: write_part(
            run.store.push_folder(id),
            part,
            encode(
                torch.ones(run.info.parts[part].size) if values is None else values(part), None, "float32"
            )[0],
        )
        for part in genuine.files
    }
    run.store.announce(genuine.model_copy(update={"id": id, "files": files, "time": 0} | fields))
    return id


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("nan", "not finite"),
        ("inf", "not finite"),
        ("3e38", "not finite"),
        ("size", "does not hold"),
        ("session", "another session"),
        ("stranger", "not on the roster"),
        ("base", "no round"),
        ("byte", "checksum"),
        ("manifest", "checksum"),
        ("missing", "is missing"),
    ],
)
def test_an_invalid_push_never_reaches_the_global_weights(sea, fault, reason):
    run, honest = sea(), sea()
    honest.round(changes(1))
    for island, change in zip(run.members, changes(1), strict=True):
        island.train(change)
    genuine, last = run.store.push(run.pushed(2)[0]), len(run.info.parts) - 1

    def values(part):
        found = torch.ones(run.info.parts[part].size + (fault == "size"))
        found[-1] = float(fault) if part == last and fault in ("nan", "inf", "3e38") else 1
        return found

    fields = {"session": {"session_sha256": honest.info.session_sha256}, "stranger": {"member": "x"}}
    id = forge(run, genuine, values, **(fields | {"base": {"base_round": 5}}).get(fault, {}))
    file = run.store.push_folder(id).children()[-1]
    if fault in ("byte", "manifest"):
        flip(file if fault == "byte" else run.store.root / f"inbox/{id}.json", -9)
    if fault == "missing":
        file.remove()
    until(run.merge)
    assert torch.equal(run.weights(), honest.weights())
    assert run.store.rejected() == [id] and reason in run.store.rejection(id)
    assert audit(run.store).problem is None


def flip(file, place):
    content = bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(bytes(content))


def test_an_island_whose_push_was_corrupted_sends_it_again(sea):
    run, honest = sea(**LOSSY), sea(**LOSSY)
    for island, change in zip(run.members, changes(1), strict=True):
        island.train(change)
    flip(run.store.push_folder(run.pushed(2)[0]).children()[0], -1)
    assert run.merge() is None
    until(
        lambda: [island.session.sync(None, False) for island in run.members] and len(run.store.inbox()) == 2
    )
    run.merge()
    for island in run.members:
        island.wait()
    run.round(changes(2))
    for number in (1, 2):
        honest.round(changes(number))
    assert torch.equal(run.weights(), honest.weights())


def test_weights_that_are_not_finite_are_not_pushed(sea):
    with pytest.raises(UserError, match="'east' are not finite"):
        sea().members[0].train(drawn(0, float("nan")))


def test_a_members_first_valid_push_wins(sea):
    run = sea()
    for island, change in zip(run.members, changes(1), strict=True):
        island.train(change)
    ids = run.pushed(2)
    later = forge(run, run.store.push(ids[0]), time=2e9)
    assert {push.id for push in run.merge().pushes} == set(ids)
    assert not run.syncer.due() and not run.store.inbox() and not run.store.push_folder(later).exists()


def test_a_last_push_from_before_steps_was_raised_joins_no_other_round(sea):
    run = sea(sync_every=2)
    east, west = run.members
    east.train(drawn(1), is_last=True)
    run.pushed(1)
    east.close()
    for island in (west, run.join("east")):
        island.train(drawn(1)), island.train(drawn(2))
    assert [push.step for push in run.merge().pushes] == [2, 2]
    assert not run.syncer.due() and not run.store.inbox()


def test_a_syncer_that_was_replaced_spoils_no_round(sea, root):
    run = sea(root)
    for island, change in zip(run.members, changes(1), strict=True):
        island.train(change)
    late = Syncer(run.store, run.settings)
    pushes, round = until(late.due), run.merge()
    assert late.merge(pushes[:1]) == round == run.store.round(1) and audit(run.store).problem is None


def test_a_round_that_waits_too_long_names_who_is_missing(sea):
    run = sea(names=("a", "b", "c"), wait_minutes=0.001)
    run.members[1].train(drawn(1))
    with pytest.raises(UserError, match=r"round 1 has waited islands.wait_minutes for a, c"):
        run.merge()


class Killed(BaseException):
    pass


def test_a_syncer_killed_at_any_write_or_removal_ends_with_the_same_weights(sea, monkeypatch):
    honest = sea(**LOSSY)
    for number in range(1, 5):
        honest.round(changes(number))
    for fatal in count():
        run, calls = sea(**LOSSY), count()
        for number in (1, 2, 3):
            run.round(changes(number))
        for island, change in zip(run.members, changes(4), strict=True):
            island.train(change)
        run.pushed(2)

        def dying(method, calls=calls, fatal=fatal):
            def call(self, *arguments):
                if "/members/" not in str(self) and next(calls) >= fatal:
                    raise Killed
                return method(self, *arguments)

            return call

        with monkeypatch.context() as patch:
            for name in ("write_bytes", "remove"):
                patch.setattr(Location, name, dying(getattr(Location, name)))
            try:
                run.merge()
                run.syncer.due()
                break
            except Killed:
                pass
        run.syncer = Syncer(run.store, run.settings)
        if run.syncer.round.number == 3:
            run.merge()
        assert not run.syncer.due() and audit(run.store).problem is None
        for island in run.members:
            island.wait()
            assert torch.equal(flat(island.tensors), honest.weights())
        run.close()
    assert fatal > 12


@pytest.mark.parametrize("saved", ["after a round", "before its push is merged"])
@pytest.mark.parametrize("dies", ["before pushing", "after pushing", "after the commit"])
def test_an_island_replays_from_its_checkpoint_without_pushing_again(sea, tmp_path, saved, dies):
    run, honest = sea(**LOSSY), sea(**LOSSY)
    for number in range(1, 8):
        honest.round(changes(number))
    east, west = run.members
    run.round(changes(1))
    for island, change in zip(run.members, changes(2), strict=True):
        island.train(change)
    if saved == "after a round":
        run.merge()
        east.wait()
    east.session.save(tmp_path)
    tensors = dict(east.tensors)
    run.store.write_member("east", Member(steps=7, replays_from=1))
    run.store.write_member("west", Member(steps=7, replays_from=9))
    if saved != "after a round":
        run.merge()
    east.wait(), west.wait()
    for number in (3, 4, 5):
        run.round(changes(number))
    west.train(changes(6)[1])
    if dies != "before pushing":
        east.train(changes(6)[0])
        run.pushed(2)
    if dies == "after the commit":
        run.merge()
    east.close()

    before = set(run.store.inbox())
    run.members[0] = east = run.join("east", checkpoint=tmp_path, tensors=tensors)
    east.step = 2
    for number in (3, 4, 5, 6):
        east.wait()
        assert set(run.store.inbox()) <= before | {id for id in run.store.inbox() if id.endswith("west")}
        east.train(changes(number)[0])
    if dies != "after the commit":
        run.merge()
    east.wait(), west.wait()
    run.round(changes(7))
    assert torch.equal(flat(east.tensors), honest.weights()) and torch.equal(run.weights(), honest.weights())


def test_an_island_that_has_lost_its_checkpoints_catches_up_from_the_newest_weights(sea, caplog):
    run = sea()
    for name in ("east", "west"):
        run.store.write_member(name, Member(steps=9, replays_from=9))
    for number in range(1, 6):
        run.round(changes(number))
    kept = {kind: [f.name for f in (run.store.root / kind).children()] for kind in ("weights", "broadcasts")}
    assert kept == {"weights": ["000003", "000004", "000005"], "broadcasts": ["000004", "000005"]}
    assert len((run.store.root / "pushes").children()) == 4
    run.members[0].close()
    run.members[0] = east = run.join("east")
    assert not any(east.train(drawn(step)).must_wait for step in range(5))
    assert torch.equal(flat(east.tensors), run.weights()) and "no longer kept" in caplog.text
    assert run.round(changes(6)).number == 6


def test_an_audit_names_the_round_of_any_changed_byte(sea):
    run = sea(**LOSSY)
    rounds = [run.round(changes(number)) for number in range(1, 5)]
    assert audit(run.store).model_dump() == {
        "rounds": 5,
        "recomputed": [3, 4],
        "wrong_round": None,
        "problem": None,
    }
    owners = {push.id: round.number for round in rounds for push in round.pushes}
    names = [
        n for n in run.store.root.files() if n.startswith(("rounds", "weights", "outer", "broad", "push"))
    ]
    assert len(names) > 30
    for name in names:
        file, key = run.store.root / name, Path(name.split("/")[1]).stem
        for place in (0, 20, file.size() // 2, -1):
            flip(file, place)
            assert audit(run.store).wrong_round == (owners.get(key) or int(key)), name
            flip(file, place)
    run.store.push_folder(rounds[2].pushes[0].id).children()[0].remove()
    assert audit(run.store).wrong_round == 3


def test_an_audit_finds_a_syncer_that_cheats_with_good_checksums(sea, monkeypatch):
    run = sea()
    run.round(changes(1))
    monkeypatch.setattr(
        "skerry.sync.merge._pushed", lambda _, info, __, part: torch.ones(info.parts[part].size)
    )
    run.round(changes(2))
    monkeypatch.undo()
    run.round(changes(3))
    assert (found := audit(run.store)).wrong_round == 2 and "not what its pushes" in found.problem
    altered = run.store.round(1).model_copy(update={"merge_seconds": 9})
    (run.store.root / "rounds/000001.json").write_bytes(sealed(altered))
    assert audit(run.store).problem == "it does not follow from round 1"
