"""One holder at a time of a folder: by a file lock on a disk, and by a lease on S3."""

import fcntl
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Protocol
from uuid import uuid4

from pydantic import BaseModel

from skerry.errors import UserError
from skerry.storage.documents import numbered, read_model, write_model
from skerry.storage.location import Location

LOCK_NAMES = ("writer.lock", "writers")
LEASE_SECONDS = 30.0
_CLOCK_SKEW_SECONDS = 300


class Busy(UserError):
    def __init__(self, folder: Location) -> None:
        super().__init__(f"{folder} is already running in another process; a run has one writer")


class Superseded(UserError):
    def __init__(self, folder: Location) -> None:
        super().__init__(f"another process has taken {folder} over, so this one stops")


class Lock(Protocol):
    def held(self) -> AbstractContextManager[None]:
        """Raises Busy while another holder lives."""

    def has_holder(self) -> bool: ...

    def require(self) -> None:
        """Call before a write. Raises Superseded if this holder was taken for dead."""


def lock_on(folder: Location) -> Lock:
    return Lease(folder) if folder.is_remote else FileLock(folder)


@contextmanager
def in_turn(folder: Location) -> Iterator[None]:
    """Hold the folder, however long others do first."""
    with ExitStack() as stack:
        while True:
            with suppress(Busy):
                stack.enter_context(lock_on(folder).held())
                break
        yield


class FileLock:
    """The kernel drops it when the process ends, however it ends."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._file = folder, Path(folder, LOCK_NAMES[0])

    @contextmanager
    def held(self) -> Iterator[None]:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("ab") as file:
            deadline = time.monotonic() + 1  # `has_holder` holds the lock for a moment
            while not _try_lock(file, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise Busy(self._folder)
                time.sleep(0.02)
            yield

    def has_holder(self) -> bool:
        with suppress(FileNotFoundError), self._file.open("rb") as file:
            return not _try_lock(file, fcntl.LOCK_SH)
        return False

    def require(self) -> None:
        """It cannot be lost."""


def _try_lock(file: IO[bytes], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class _Beat(BaseModel):
    holder: str
    time: float
    released: bool = False


class Lease:
    """Each holder creates the next numbered file and keeps rewriting it. The highest number wins."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._beats = folder, folder / LOCK_NAMES[1]
        self._number: int | None = None
        self._holder = uuid4().hex
        self._renewed = 0.0
        self._is_superseded = False

    @contextmanager
    def held(self) -> Iterator[None]:
        number = self._wait_for_vacancy() + 1
        self._renewed, self._is_superseded = time.time(), False
        try:
            self._file(number).create(_Beat(holder=self._holder, time=time.time()).model_dump_json().encode())
        except FileExistsError:  # perhaps by our own request, sent again after a lost reply
            if (beat := self._newest()[1]) is None or beat.holder != self._holder:
                raise Busy(self._folder) from None
        self._number, ended = number, threading.Event()

        def keep() -> None:
            while not ended.wait(LEASE_SECONDS / 10):
                with suppress(OSError, UserError):  # `require` reports it where it matters
                    self._renew(number)

        thread = threading.Thread(target=keep, name="skerry-lease", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            self._number = None
            with suppress(OSError):  # it runs out by itself
                write_model(self._file(number), _Beat(holder=self._holder, time=time.time(), released=True))

    def has_holder(self) -> bool:
        beat = self._newest()[1]
        return beat is not None and not beat.released and time.time() < beat.time + LEASE_SECONDS

    def require(self) -> None:
        if self._number is not None and time.time() > self._renewed + LEASE_SECONDS / 2:
            self._renew(self._number)
        if self._is_superseded:
            raise Superseded(self._folder)

    def _wait_for_vacancy(self) -> int:
        """Two machines' clocks may differ, so a holder counts as dead once it is seen not to beat."""
        first = number, beat = self._newest()
        is_recent = beat and time.time() < beat.time + LEASE_SECONDS + _CLOCK_SKEW_SECONDS
        deadline = time.monotonic() + (LEASE_SECONDS if is_recent else 0)
        while beat and not beat.released and time.monotonic() < deadline:
            if (number, beat) != first:
                raise Busy(self._folder)
            time.sleep(LEASE_SECONDS / 60)
            number, beat = self._newest()
        return number

    def _renew(self, number: int) -> None:
        now = time.time()
        write_model(self._file(number), _Beat(holder=self._holder, time=now))
        self._is_superseded |= any(other > number for other, _ in numbered(self._beats))
        self._renewed = now

    def _newest(self) -> tuple[int, _Beat | None]:
        for number, file in numbered(self._beats)[-1:]:
            return number, read_model(file, _Beat)
        return 0, None

    def _file(self, number: int) -> Location:
        return self._beats / f"{number:06d}.json"
