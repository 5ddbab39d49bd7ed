"""The owner of the global weights: it decides when a round is due, and commits it."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from skerry.config.islands import IslandsConfig
from skerry.errors import Damaged, UserError
from skerry.storage.checksums import FileEntry
from skerry.storage.location import in_threads
from skerry.store.islands_store import IslandsStore, parse_push_id, write_part
from skerry.store.rounds import IslandsInfo, Kind, Push, Round
from skerry.sync.merge import BadPush, merged_files, require_fitting, shares_of, weights_file
from skerry.sync.parts import Trained, for_parts, joined
from skerry.sync.pruning import is_settled, prune

logger = logging.getLogger(__name__)


def publish_start(store: IslandsStore, info: IslandsInfo, trained: Trained) -> None:
    """Commit round 0, so that LoRA factors and critics start alike everywhere."""
    folder, zeros = store.folder("weights", 0), [0] * info.contracts.session.fragments

    def write(number: int) -> FileEntry:
        part = info.parts[number]
        return write_part(folder, number, weights_file(joined(part, trained[part.role])))

    weights = for_parts(info, info.parts_of(None), write)
    store.commit(
        Round(number=0, previous_sha256=store.info_sha256(), weights=weights, heads=zeros, counts=zeros)
    )


class Syncer:
    def __init__(self, store: IslandsStore, settings: IslandsConfig) -> None:
        self.store, self.info, self._settings = store, store.require_info(), settings
        self.round, self._sha256 = store.sealed_round(store.newest_number())
        self._waiting: dict[str, tuple[Push, float]] = {}  # by id, with when it was first seen

    @property
    def has_pushes(self) -> bool:
        return bool(self._waiting)

    def due(self) -> list[Push]:
        """The pushes of the next round, by member, if its time has come."""
        self._read_inbox()
        rounds: dict[int, dict[str, tuple[Push, float]]] = {}
        for push, seen in sorted(self._waiting.values(), key=lambda entry: (entry[0].step, entry[0].time)):
            key = push.step if self._settings.is_strict else push.fragment
            rounds.setdefault(key, {}).setdefault(push.member, (push, seen))
        for entries in sorted(rounds.values(), key=lambda e: min(seen for _, seen in e.values())):
            pushes = [entries[member][0] for member in sorted(entries)]
            if self._is_complete(
                pushes, sorted(time.monotonic() - seen for _, seen in entries.values())[::-1]
            ):
                return pushes
        return []

    def merge(self, pushes: Sequence[Push]) -> Round | None:
        """Commit their round. If one of them is invalid, it is rejected and nothing else changes."""
        began, store, before, fragment = time.monotonic(), self.store, self.round, pushes[0].fragment
        if is_settled(pushes[0].id, before):  # this is a retry
            return before
        round = before.model_copy(deep=True, update={"number": before.number + 1})
        round.previous_sha256, round.fragment, round.pushes = self._sha256, fragment, list(pushes)
        round.shares = shares_of(pushes, self.info, before, store)

        def write(kind: Kind, part: int, content: bytes) -> FileEntry:
            store.lock.require()
            return write_part(store.folder(kind, before.number + 1), part, content)

        try:
            round = round.model_copy(update=merged_files(store, self.info, before, round, write))
        except BadPush as error:
            self._reject(error.push.id, error.reason)
            return None
        round.heads[fragment], round.counts[fragment] = round.number, before.counts[fragment] + 1
        for push in pushes:
            round.settled.setdefault(push.member, [0] * len(round.heads))[fragment] = push.step
        round.kept_from = max(before.kept_from, round.number - self._settings.keep_rounds * len(round.heads))
        round.waits = {push.member: time.monotonic() - self._waiting[push.id][1] for push in pushes}
        round.merge_seconds = time.monotonic() - began
        self.round, self._sha256 = store.commit(round)
        self.tidy()
        return self.round

    def tidy(self) -> None:
        with suppress(OSError):  # the next round does it
            prune(self.store, self.info, self.round)

    def _is_complete(self, pushes: list[Push], ages: list[float]) -> bool:
        """`ages` are the seconds for which they have waited, longest first."""
        settings, present = self._settings, {push.member for push in pushes}
        if roster := self.info.contracts.session.roster:
            missing = [name for name in roster if name not in present]
            if missing and ages[0] > 60 * settings.wait_minutes:
                raise UserError(
                    f"round {self.round.number + 1} has waited islands.wait_minutes for {', '.join(missing)}"
                )
            return not missing
        expected = present | self._awaited(pushes)
        quorum = min(settings.quorum or (len(expected) + 1) // 2, len(expected))
        if any(push.is_last for push in pushes):  # its island is waiting to leave
            quorum = 1
        return present == expected or (len(ages) >= quorum and ages[quorum - 1] >= settings.grace_seconds)

    def _awaited(self, pushes: list[Push]) -> set[str]:
        """Not an island that has died, or has pushed this fragment for the last time.

        A last push may have waited for the one before it already, so not one that is a turn behind it either.
        """
        settled = partial(self.round.settled_step, fragment=pushes[0].fragment)
        pace = max((settled(push.member) for push in pushes if push.is_last), default=0)
        names = [
            name
            for name in set(self.store.live_members()) - {push.member for push in pushes}
            if settled(name) > pace - self._settings.sync_every
        ]
        members = zip(names, in_threads(self.store.member, names), strict=True)
        return {name for name, member in members if member is None or settled(name) < member.steps}

    def _read_inbox(self) -> None:
        ids = self.store.inbox()
        self._waiting = {id: self._waiting[id] for id in ids if id in self._waiting}
        for id in ids:
            if is_settled(id, self.round):
                self.store.take_from_inbox(id)
                self._waiting.pop(id, None)
            elif id not in self._waiting:
                self._admit(id)

    def _admit(self, id: str) -> None:
        try:
            push = self.store.push(id)
            require_fitting(push, self.info)
            if (push.id, (push.member, push.step, push.fragment)) != (id, parse_push_id(id)):
                raise BadPush(push, "its name does not match its content")
            if not 0 <= push.base_round <= self.round.number:
                raise BadPush(push, "its base is no round of this run")
        except FileNotFoundError:
            return
        except Damaged as error:
            self._reject(id, error.reason if isinstance(error, BadPush) else str(error))
        else:
            self._waiting[id] = push, time.monotonic()

    def _reject(self, id: str, reason: str) -> None:
        logger.warning("The push %s was rejected: %s.", id, reason)
        self.store.reject(id, reason)
        self._waiting.pop(id, None)
