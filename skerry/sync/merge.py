"""A round's arithmetic, one part and one push at a time, so that memory does not grow with either.

With d the pushes' weighted mean: m <- momentum * m + d, and the weights move by lr * (d + momentum * m).
"""

from collections.abc import Iterator, Sequence

import torch
from safetensors.torch import load, save
from torch import Tensor

from skerry.errors import Damaged
from skerry.store.islands_store import IslandsStore, read_part
from skerry.store.rounds import IslandsInfo, Kind, Push, Round
from skerry.sync import wire


class BadPush(Damaged):
    def __init__(self, push: Push, reason: str) -> None:
        super().__init__(f"the push {push.id} is invalid: {reason}")
        self.push, self.reason = push, reason


def require_fitting(push: Push, info: IslandsInfo) -> None:
    """What can be told without its tensors."""
    roster = info.contracts.session.roster
    if push.session_sha256 != info.session_sha256:
        raise BadPush(push, "it belongs to another session")
    if roster and push.member not in roster:
        raise BadPush(push, "its island is not on the roster")
    if not push.files or sorted(push.files) != info.parts_of(push.fragment) or push.tokens < 0:
        raise BadPush(push, "it does not hold a fragment")


def shares_of(pushes: Sequence[Push], info: IslandsInfo, before: Round, store: IslandsStore) -> list[int]:
    """Equal in strict mode. Else by tokens, and none for a push that is too stale."""
    session = info.contracts.session
    if session.mode == "strict":
        return [1] * len(pushes)
    ages = [before.counts[p.fragment] - store.round(p.base_round).counts[p.fragment] for p in pushes]
    return [push.tokens * (age <= session.max_staleness) for push, age in zip(pushes, ages, strict=True)]


def merged_files(
    store: IslandsStore, info: IslandsInfo, before: Round, pushes: Sequence[Push], shares: Sequence[int]
) -> Iterator[tuple[Kind, int, bytes]]:
    """The files of the round that follows `before`. They count for nothing if this raises BadPush."""
    session = info.contracts.session
    outer = session.outer
    for part in info.parts_of(pushes[0].fragment):
        size = info.parts[part].size
        change = torch.zeros(size)
        for push, share in zip(pushes, shares, strict=True):
            values = _pushed(store, info, push, part)
            change += values if share == 1 else values.mul_(share)
        change /= max(1, sum(shares))
        state = {}
        if part in before.outer:
            state = load(store.read_state("outer", before, info, part))
        if outer.momentum:
            state["momentum"] = state.get("momentum", 0) * outer.momentum + change
            change += state["momentum"] * outer.momentum
        broadcast, owed = wire.encode(change.mul_(outer.lr), state.get("owed"), session.wire)
        yield "broadcasts", part, broadcast
        if state := state | ({} if owed is None else {"owed": owed}):
            yield "outer", part, save(state)
        received = change if owed is None else wire.decode(broadcast, size, session.wire)
        yield "weights", part, weights_file(read_weights(store, info, before, part).add_(received))


def weights_file(values: Tensor) -> bytes:
    return wire.encode(values, None, "float32")[0]


def read_weights(store: IslandsStore, info: IslandsInfo, round: Round, part: int) -> Tensor:
    content = store.read_state("weights", round, info, part)
    return wire.decode(content, info.parts[part].size, "float32")


def _pushed(store: IslandsStore, info: IslandsInfo, push: Push, part: int) -> Tensor:
    try:
        content = read_part(store.push_folder(push.id), part, push.files)
        values = wire.decode(content, info.parts[part].size, info.contracts.session.wire)
    except FileNotFoundError:
        raise BadPush(push, f"its part {part} is missing") from None
    except Damaged as error:
        raise BadPush(push, str(error)) from None
    if not wire.is_finite(values):
        raise BadPush(push, "it holds values that are not finite")
    return values
