"""Deleting the tensors of old rounds. Their records stay."""

from dataclasses import dataclass

from skerry.storage.documents import numbered
from skerry.storage.location import Location, in_threads
from skerry.store.islands_store import IslandsStore, parse_push_id
from skerry.store.rounds import IslandsInfo, Round


@dataclass(frozen=True)
class Needs:
    """What the islands may yet ask for."""

    broadcasts_after: int
    whole: set[int]  # rounds


def needs_of_islands(store: IslandsStore, info: IslandsInfo, newest: int) -> Needs:
    """A strict island replays exactly, from its checkpoint. A decoupled one can start anew from any round."""
    readings = [reading for reading in in_threads(store.reading, store.live_members()) if reading]
    members = in_threads(store.member, info.contracts.session.roster or ())
    replays = [member.replays_from if member else 0 for member in members]
    return Needs(
        min([newest, *replays, *(reading.round for reading in readings)]),
        {reading.round for reading in readings if reading.is_whole} | ({0} & set(replays)),
    )


def prune(store: IslandsStore, info: IslandsInfo, newest: Round) -> None:
    needs, kept_from = needs_of_islands(store, info, newest.number), newest.kept_from
    bases = {
        head
        for round in {kept_from, *needs.whole}
        if round <= newest.number
        for head in store.round(round).heads
    }
    old = [
        folder
        for kind in ("weights", "outer")
        for number, folder in numbered(store.root / kind)
        if number <= kept_from and number not in bases
    ]
    old += [f for n, f in numbered(store.root / "broadcasts") if n <= min(kept_from, needs.broadcasts_after)]
    audited = {push.id for n in range(kept_from + 1, newest.number + 1) for push in store.round(n).pushes}
    pushes = (store.root / "pushes").children()  # with the rejected, and what a killed island has left
    old += [folder for folder in pushes if folder.name not in audited and is_settled(folder.name, newest)]
    store.lock.require()
    in_threads(Location.remove, old)


def is_settled(id: str, round: Round) -> bool:
    member, step, fragment = parse_push_id(id) or ("", 0, -1)
    return 0 <= fragment < len(round.heads) and round.settled_step(member, fragment) >= step
