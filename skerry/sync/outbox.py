"""Sending an island's pushes, on a thread, so that a slow link holds no training up."""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from torch import Tensor

from skerry.errors import Interrupted
from skerry.store.islands_store import IslandsStore, new_push_id, parse_push_id, write_part
from skerry.store.rounds import IslandsInfo, Push
from skerry.sync import wire


@dataclass(frozen=True)
class Sent:
    id: str | None  # None if a round has settled that step already
    owed: dict[int, Tensor]  # what a lossy format has left for the next push


class Outbox:
    def __init__(self, store: IslandsStore, info: IslandsInfo) -> None:
        self._store, self._wire = store, info.contracts.session.wire
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="skerry-push")
        self._closed = threading.Event()

    def send(self, push: Push, changes: Mapping[int, Tensor], owed: Mapping[int, Tensor]) -> Future[Sent]:
        """It uploads nothing if this island has pushed that step before, as when it replays."""
        return self._thread.submit(self._send, push, dict(changes), dict(owed))

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _send(self, push: Push, changes: dict[int, Tensor], owed: dict[int, Tensor]) -> Sent:
        store, key = self._store, (push.member, push.step, push.fragment)
        # In this order, as the syncer commits a round before it takes the pushes from the inbox.
        waiting = {id for id in store.inbox() if parse_push_id(id) == key}
        earlier = min(waiting and waiting - set(store.rejected()), default=None)
        newest = store.newest_round(known=push.base_round)
        is_new = not earlier and not (newest and newest.settled_step(push.member, push.fragment) >= push.step)
        id, files, left = new_push_id(*key), {}, dict[int, Tensor]()
        for part, change in changes.items():
            if self._closed.is_set():
                raise Interrupted
            content, rest = wire.encode(change, owed.get(part), self._wire)
            left |= {} if rest is None else {part: rest}
            if is_new:
                files[part] = write_part(store.push_folder(id), part, content)
        if is_new:
            store.announce(push.model_copy(update={"id": id, "files": files, "time": time.time()}))
        return Sent(id if is_new else earlier, left)
