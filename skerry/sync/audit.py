"""Checking a run's rounds against each other and against their pushes."""

from contextlib import suppress

from pydantic import BaseModel

from skerry.errors import Damaged
from skerry.storage.checksums import describe_bytes
from skerry.store.islands_store import IslandsStore, read_part
from skerry.store.rounds import IslandsInfo, Kind, Round
from skerry.sync.merge import merged_files, require_fitting, shares_of
from skerry.sync.parts import for_parts

_KINDS: tuple[Kind, ...] = ("weights", "outer", "broadcasts")


class Audit(BaseModel):
    rounds: int  # whose records are intact and chained, round 0 included
    recomputed: list[int] = []
    wrong_round: int | None = None
    problem: str | None = None


def audit(store: IslandsStore) -> Audit:
    """Stops at the first round that is wrong. The run may go on meanwhile."""
    result, before = Audit(rounds=0), None
    try:
        info = store.require_info()
        link, kept_from = store.info_sha256(), _kept_from(store)
        for number in range(store.newest_number() + 1):
            round, sha256 = store.sealed_round(number)
            if (round.number, round.previous_sha256) != (number, link):
                raise Damaged(
                    "it does not follow from " + (f"round {number - 1}" if number else "islands.json")
                )
            try:
                _check_files(store, info, round, must_exist=number > kept_from)
                if before and number > kept_from:
                    _recompute(store, info, before, round)
                    result.recomputed.append(number)
            except (Damaged, FileNotFoundError):
                if number > _kept_from(store) or number <= kept_from:  # else it was pruned just now
                    raise
            before, link, result.rounds = round, sha256, number + 1
    except (Damaged, FileNotFoundError) as error:
        result.wrong_round = result.rounds
        result.problem = str(error) if isinstance(error, Damaged) else f"a file is missing ({error})"
    return result


def _kept_from(store: IslandsStore) -> int:
    try:
        return newest.kept_from if (newest := store.newest_round()) else 0
    except Damaged:  # it is named when its turn comes
        return store.newest_number()


def _check_files(store: IslandsStore, info: IslandsInfo, round: Round, must_exist: bool) -> None:
    def check(part: int) -> None:
        for kind in _KINDS:
            if part in getattr(round, kind):
                with suppress(*[] if must_exist else [FileNotFoundError]):
                    read_part(store.folder(kind, round.number), part, getattr(round, kind))

    for_parts(info, info.parts_of(round.fragment), check)


def _recompute(store: IslandsStore, info: IslandsInfo, before: Round, round: Round) -> None:
    roster = info.contracts.session.roster
    for push in round.pushes:
        require_fitting(push, info)
    if not round.pushes or (roster and [push.member for push in round.pushes] != roster):
        raise Damaged("it lacks an island's push")
    if round.shares != shares_of(round.pushes, info, before, store):
        raise Damaged("its pushes are weighted wrongly")
    expected = merged_files(store, info, before, round, lambda kind, part, content: describe_bytes([content]))
    for kind in _KINDS:
        if getattr(round, kind) != expected[kind]:
            raise Damaged(f"its files in {kind}/ are not what its pushes and its base give")
