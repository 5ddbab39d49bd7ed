"""Sending an island's pushes, on a thread, so that a slow link holds no training up."""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from torch import Tensor

from skerry.errors import Interrupted
from skerry.storage.checksums import FileEntry
from skerry.store.islands_store import IslandsStore, new_push_id, parse_push_id, write_part
from skerry.store.rounds import IslandsInfo, Push
from skerry.sync import wire
from skerry.sync.parts import for_parts


@dataclass(frozen=True)
class Sent:
    id: str | None  # None if a round has settled that step already
    owed: dict[int, Tensor]  # what a lossy format has left for the next push


class Outbox:
    def __init__(self, store: IslandsStore, info: IslandsInfo) -> None:
        self._store, self._info, self._wire = store, info, info.contracts.session.wire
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
        if not is_new and self._wire == "float32":  # a lossy format has to work out what is owed
            return Sent(earlier, {})
        id = new_push_id(*key)

        def send(part: int) -> tuple[FileEntry | None, Tensor | None]:
            if self._closed.is_set():
                raise Interrupted
            encoded = wire.encode(changes[part], owed.get(part), self._wire)
            return write_part(store.push_folder(id), part, encoded.content) if is_new else None, encoded.owed

        sent = for_parts(self._info, changes, send)
        if is_new:
            files = {part: entry for part, (entry, _) in sent.items()}
            store.announce(push.model_copy(update={"id": id, "files": files, "time": time.time()}))
        left = {part: rest for part, (_, rest) in sent.items() if rest is not None}
        return Sent(id if is_new else earlier, left)
