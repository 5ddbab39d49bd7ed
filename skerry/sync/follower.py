"""An island's copy of the global weights, which a thread keeps up with the rounds."""

import logging
import threading
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from skerry.errors import Damaged
from skerry.storage.checksums import describe_bytes
from skerry.store.islands_store import IslandsStore, read_part
from skerry.store.rounds import IslandsInfo, Reading, Round
from skerry.sync import wire
from skerry.sync.merge import read_weights, weights_file
from skerry.sync.parts import for_parts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class View:
    """A part that changes is a new tensor, so a view can be used while the next is made."""

    round: Round | None  # None for the weights that the island has loaded by itself
    parts: Mapping[int, Tensor]


class Follower:
    def __init__(self, store: IslandsStore, info: IslandsInfo, member: str, view: View, limit: float) -> None:
        self.view = view
        self.limit = limit  # the last round to go to
        self.rejected: set[str] = set()
        self._store, self._info, self._member = store, info, member
        self._is_strict = info.contracts.session.mode == "strict"
        self._error: Exception | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._follow, name="skerry-follower", daemon=True).start()

    def raise_error(self) -> None:
        """The thread then tries again."""
        if error := self._error:
            self._error = None
            raise error

    def close(self) -> None:
        self._closed.set()

    def _follow(self) -> None:
        while not self._closed.is_set():
            try:
                if self._error is None:
                    self.rejected = set(self._store.rejected())
                    while not self._closed.is_set() and (view := self._next()):
                        self.view = view
            except Exception as error:
                self._error = error
            self._closed.wait(self._store.poll_seconds)

    def _next(self) -> View | None:
        current = self.view.round
        number = current.number + 1 if current else 0
        if number > self.limit:
            return None
        try:
            round = self._store.round(number)
        except FileNotFoundError:
            return None
        try:
            if self._is_strict:
                return self._after(round) if current else self._whole(round)
            if current and not self._is_far_behind(round):
                return self._after(round)
        except (FileNotFoundError, Damaged) as error:
            if self._is_strict or isinstance(error, Damaged):
                cause = error if isinstance(error, Damaged) else "it is no longer kept"
                logger.warning(
                    "Round %d cannot be applied (%s), so the newest weights are read.", number, cause
                )
        return self._newest()

    def _is_far_behind(self, round: Round) -> bool:
        """Whether the broadcasts from this one on are twice as much as the whole weights."""
        whole, one = (sum(e.size for e in entries.values()) for entries in (round.weights, round.broadcasts))
        return self._store.has_round(round.number + 2 * whole // one)

    def _after(self, round: Round) -> View:
        parts, folder = dict(self.view.parts), self._store.folder("broadcasts", round.number)

        def moved(part: int) -> Tensor:
            content = read_part(folder, part, round.broadcasts)
            return wire.decode(content, len(parts[part]), self._info.contracts.session.wire).add_(parts[part])

        parts |= for_parts(self._info, round.broadcasts, moved)
        self._store.write_reading(self._member, Reading(round=round.number, is_whole=False))
        return View(round, parts)

    def _newest(self) -> View:
        while True:
            round = self._store.newest_round()
            assert round is not None
            try:
                return self._whole(round)
            except FileNotFoundError:  # pruned, unless no round has come since
                if self._store.newest_number() == round.number:
                    raise

    def _whole(self, round: Round) -> View:
        """Only the parts that differ are downloaded. Of the starting model that may be none."""
        self._store.write_reading(self._member, Reading(round=round.number, is_whole=True))

        def current(part: int) -> Tensor:
            values = self.view.parts[part]
            is_same = describe_bytes([weights_file(values)]) == round.weights[part]
            return values if is_same else read_weights(self._store, self._info, round, part)

        parts = for_parts(self._info, self.view.parts, current)
        self._store.write_reading(self._member, Reading(round=round.number, is_whole=False))
        return View(round, parts)
