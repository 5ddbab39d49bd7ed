"""An island's side of the exchange, beside its trainer. One rule serves every mode.

The trainer's weights are the global ones (`base`) plus the island's own progress. A push sends that progress.
When the global weights move, the progress that no round has taken is put on top of the new ones. A strict
island waits for that, so it has none left.
"""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Protocol

from pydantic import BaseModel
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from skerry.config.islands import Role
from skerry.errors import UserError
from skerry.records import StepRecord
from skerry.store.islands_store import IslandsStore
from skerry.store.rounds import Push, Round
from skerry.sync import wire
from skerry.sync.follower import Follower, View
from skerry.sync.outbox import Outbox, Sent

logger = logging.getLogger(__name__)

_TRIES = 3


class Weights(Protocol):
    """A trainer's master weights, as flat float32 tensors on the CPU."""

    def read(self, role: Role, names: Sequence[str]) -> Tensor: ...

    def write(self, role: Role, names: Sequence[str], values: Tensor) -> None: ...


class Standing(BaseModel):
    """Where an island stands after a call."""

    round: int | None  # that it has applied
    must_wait: bool
    is_global: bool  # its weights are exactly that round's
    policy_version: int = 0


class _State(BaseModel):
    round: int | None = None
    step: int = 0
    pushed: list[int]  # for each fragment: the step of its last push,
    tokens: list[int]  # and the tokens trained since
    unreported: list[StepRecord] = []
    open: dict[int, Push] = {}  # by fragment, those that no round has settled


@dataclass
class _Upload:
    future: Future[Sent]
    rejections: int = 0


class Session:
    def __init__(self, store: IslandsStore, member: str, weights: Weights, checkpoint: Path | None) -> None:
        self._store, self._member, self._weights = store, member, weights
        self._info = info = store.require_info()
        self._settings = info.contracts.session
        self._is_strict, fragments = self._settings.mode == "strict", self._settings.fragments
        self._base: dict[int, Tensor] = {}  # by part, as are the next two
        self._sent: dict[int, Tensor] = {}  # the progress that an open push holds
        self._owed: dict[int, Tensor] = {}
        self._state = _State(pushed=[0] * fragments, tokens=[0] * fragments)
        if checkpoint:
            self._load(checkpoint)
        else:
            self._base = {part: self._read(part) for part in info.parts_of(None)}
        self._round = None if self._state.round is None else store.round(self._state.round)
        self._starts_at = 0 if self._is_strict else store.newest_number()
        self._follower = Follower(store, info, member, View(self._round, dict(self._base)), self._limit())
        self._outbox = Outbox(store, info)
        self._uploads = {fragment: _Upload(self._send(fragment)) for fragment in self._state.open}

    def sync(self, record: StepRecord | None, is_last: bool) -> Standing:
        """Call at each step's boundary with its record, and again for as long as it says to wait."""
        state = self._state
        if record and record.step > state.step:
            state.step = record.step
            state.tokens = [count + int(record.metrics.get("trained_tokens", 0)) for count in state.tokens]
            state.unreported.append(record.model_copy(update={"metrics": {}}))  # users name some of those
        self._follower.raise_error()
        self._tend_uploads()
        self._receive(self._follower.view)
        if (round := self._round) is None or round.number < self._starts_at:
            return Standing(round=state.round, must_wait=True, is_global=False)
        for fragment in range(self._settings.fragments):
            if fragment not in state.open and self._is_due(fragment, is_last):
                self._push(fragment, round, is_last)
        self._follower.limit = self._limit()
        return Standing(
            round=state.round,
            must_wait=bool(state.open) and (self._is_strict or is_last),
            is_global=not state.open and min(state.pushed) == state.step,
        )

    def save(self, folder: Path) -> None:
        tensors = {
            f"{kind}/{part}": t for kind, parts in self._tensors().items() for part, t in parts.items()
        }
        save_file(tensors, folder / "sync.safetensors")
        (folder / "sync.json").write_text(self._state.model_dump_json())

    def close(self) -> None:
        self._follower.close()
        self._outbox.close()

    def _is_due(self, fragment: int, is_last: bool) -> bool:
        """The fragments take turns. One whose turn came while its last push was open goes next."""
        step, pushed, every = self._state.step, self._state.pushed[fragment], self._settings.sync_every
        offset = (fragment + 1) * every // self._settings.fragments
        return step > pushed and (is_last or (step - offset) // every > (pushed - offset) // every)

    def _push(self, fragment: int, round: Round, is_last: bool) -> None:
        state, parts = self._state, self._info.parts_of(fragment)
        if round.settled_step(self._member, fragment) >= state.step:  # the base has these steps already
            for part in parts:
                self._write(part, self._base[part])
        else:
            changes = {part: self._read(part).sub_(self._base[part]) for part in parts}
            if not all(map(wire.is_finite, changes.values())):
                raise UserError(
                    f"the weights of island {self._member!r} are not finite, so it pushes nothing"
                )
            self._sent |= changes
            state.open[fragment] = Push(
                session_sha256=self._info.session_sha256,
                member=self._member,
                step=state.step,
                fragment=fragment,
                base_round=round.number,
                tokens=state.tokens[fragment],
                is_last=is_last,
                steps=state.unreported,
            )
            self._uploads[fragment] = _Upload(self._send(fragment))
        state.pushed[fragment], state.tokens[fragment], state.unreported = state.step, 0, []

    def _tend_uploads(self) -> None:
        for fragment, upload in self._uploads.items():
            if not upload.future.done():
                continue
            if error := upload.future.exception():
                upload.future = self._send(fragment)
                raise error
            if (id := upload.future.result().id) and id in self._follower.rejected:
                reason, upload.rejections = self._store.rejection(id), upload.rejections + 1
                if upload.rejections == _TRIES:
                    raise UserError(f"the syncer has rejected this island's push {_TRIES} times: {reason}")
                logger.warning("A push is sent again, as the syncer has rejected it: %s.", reason)
                upload.future = self._send(fragment)

    def _receive(self, view: View) -> None:
        state, round = self._state, view.round
        if round is None or round is self._round:
            return
        settled = [f for f, push in state.open.items() if round.settled_step(self._member, f) >= push.step]
        if not all(
            self._uploads[f].future.done() and not self._uploads[f].future.exception() for f in settled
        ):
            return  # what they leave owed is not known yet
        for part, values in view.parts.items():
            fragment = self._info.parts[part].fragment
            if values is self._base[part] and fragment not in settled:
                continue
            if state.pushed[fragment] == state.step and (fragment in settled or fragment not in state.open):
                self._write(part, values)
            else:
                progress = self._read(part).sub_(self._base[part])
                self._write(
                    part, (progress.sub_(self._sent[part]) if fragment in settled else progress).add_(values)
                )
            self._base[part] = values
            if fragment in settled:
                del self._sent[part]
        for fragment in settled:
            self._owed |= self._uploads.pop(fragment).future.result().owed
            del state.open[fragment]
        self._round, state.round = round, round.number

    def _limit(self) -> float:
        """A strict island that replays takes each round at the step that it belongs to."""
        if not self._is_strict:
            return inf
        return 0 if self._round is None else self._round.number + bool(self._state.open)

    def _send(self, fragment: int) -> Future[Sent]:
        changes = {part: self._sent[part] for part in self._info.parts_of(fragment)}
        return self._outbox.send(self._state.open[fragment], changes, self._owed)

    def _read(self, part: int) -> Tensor:
        return self._weights.read(self._info.parts[part].role, list(self._info.parts[part].shapes))

    def _write(self, part: int, values: Tensor) -> None:
        self._weights.write(self._info.parts[part].role, list(self._info.parts[part].shapes), values)

    def _tensors(self) -> dict[str, dict[int, Tensor]]:
        return {"base": self._base, "sent": self._sent, "owed": self._owed}

    def _load(self, folder: Path) -> None:
        self._state = _State.model_validate_json((folder / "sync.json").read_bytes())
        with safe_open(folder / "sync.safetensors", "pt") as file:
            for key in file.keys():  # noqa: SIM118
                kind, _, part = key.partition("/")
                self._tensors()[kind][int(part)] = file.get_tensor(key).clone()  # its file will be pruned
