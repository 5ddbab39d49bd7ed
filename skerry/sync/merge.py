"""A round's arithmetic, a few parts and one push at a time, so that memory does not grow with either.

With d the pushes' weighted mean: m <- momentum * m + d, and the weights move by lr * (d + momentum * m).
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from safetensors.torch import load, save
from torch import Tensor

from skerry.errors import Damaged
from skerry.storage.checksums import FileEntry
from skerry.store.islands_store import IslandsStore, read_part
from skerry.store.rounds import Entries, IslandsInfo, Kind, Push, Round
from skerry.sync import wire
from skerry.sync.parts import for_parts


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
    bases = {number: store.round(number) for number in {push.base_round for push in pushes}}
    ages = [before.counts[p.fragment] - bases[p.base_round].counts[p.fragment] for p in pushes]
    return [push.tokens * (age <= session.max_staleness) for push, age in zip(pushes, ages, strict=True)]


def merged_files(
    store: IslandsStore,
    info: IslandsInfo,
    before: Round,
    round: Round,
    keep: Callable[[Kind, int, bytes], FileEntry],
) -> dict[str, Entries]:
    """The entries that `round`'s pushes and shares give it, by kind. `keep` takes each new file.

    The files count for nothing if this raises BadPush.
    """

    def merge(part: int) -> dict[Kind, FileEntry]:
        files = _merged_part(store, info, before, round, part)
        return {kind: keep(kind, part, content) for kind, content in files}

    entries = {"weights": dict(before.weights), "outer": dict(before.outer), "broadcasts": {}}
    for part, kept in for_parts(info, info.parts_of(round.pushes[0].fragment), merge).items():
        for kind, entry in kept.items():
            entries[kind][part] = entry
    return entries


def _merged_part(
    store: IslandsStore, info: IslandsInfo, before: Round, round: Round, part: int
) -> Iterator[tuple[Kind, bytes]]:
    session = info.contracts.session
    outer, change = session.outer, torch.zeros(info.parts[part].size)
    for push, share in zip(round.pushes, round.shares, strict=True):
        values = _pushed(store, info, push, part)
        change += values if share == 1 else values.mul_(share)
    change /= max(1, sum(round.shares))
    state = load(store.read_state("outer", before, info, part)) if part in before.outer else {}
    if outer.momentum:
        state["momentum"] = state.get("momentum", 0) * outer.momentum + change
        change += state["momentum"] * outer.momentum
    broadcast = wire.encode(change.mul_(outer.lr), state.get("owed"), session.wire)
    yield "broadcasts", broadcast.content
    if state := state | ({} if broadcast.owed is None else {"owed": broadcast.owed}):
        yield "outer", save(state)
    yield "weights", weights_file(read_weights(store, info, before, part).add_(broadcast.values))


def weights_file(values: Tensor) -> bytes:
    return wire.encode(values, None, "float32").content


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
