"""The folder that a run's islands share. The syncer is its writer, but for pushes and members' files."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import uuid4

from skerry.errors import Damaged, UserError
from skerry.storage.checksums import FileEntry, describe_bytes
from skerry.storage.documents import numbered, read_model, write_model
from skerry.storage.location import Location, in_threads
from skerry.storage.locks import LOCK_NAMES, Lock, lock_on
from skerry.storage.seals import read_sealed, sealed
from skerry.store.rounds import (
    Entries,
    IslandsInfo,
    Kind,
    Member,
    Push,
    Reading,
    Rejection,
    Round,
    SyncerRecord,
)
from skerry.store.run_store import Exported, claimed, require_readable

ISLANDS_TAG = "skerry_islands_id"  # on each island in MLflow
MARKER = "islands.json"


class IslandsStore:
    def __init__(self, location: str | Location) -> None:
        self.root = Location(location)
        self.lock = lock_on(self.root)
        self.poll_seconds = 1.0 if self.root.is_remote else 0.05

    @contextmanager
    def writing(self) -> Iterator[None]:
        with claimed(self.root, self.lock, "run of islands", MARKER):
            yield

    def info(self) -> IslandsInfo | None:
        require_readable(self.root / MARKER)
        return read_model(self.root / MARKER, IslandsInfo)

    def require_info(self) -> IslandsInfo:
        if info := self.info():
            return info
        raise UserError(f"there is no run of islands at {self.root}")

    def info_sha256(self) -> str:
        """Where the chain of rounds begins."""
        return describe_bytes([(self.root / MARKER).read_bytes()]).sha256

    def start_over(self, info: IslandsInfo) -> None:
        """What the islands keep for themselves stays, and so do their locks."""
        self.lock.require()
        kept = (MARKER, "islands", "members", *LOCK_NAMES)
        in_threads(Location.remove, [child for child in self.root.children() if child.name not in kept])
        for name in self.member_names():
            (self._member(name) / "state.json").remove()
        write_model(self.root / MARKER, info)

    def syncer(self) -> SyncerRecord | None:
        return read_model(self.root / "syncer.json", SyncerRecord)

    def write_syncer(self, record: SyncerRecord) -> None:
        self.lock.require()
        write_model(self.root / "syncer.json", record)

    def model_uri(self, round: int) -> str | None:
        """The exported model, if it is that round's."""
        exported = read_model(self.root / "model.json", Exported)
        return str(self.root / "model") if exported and exported.step == round else None

    # Rounds

    def round_numbers(self) -> list[int]:
        return [number for number, _ in numbered(self.root / "rounds")]

    def newest_number(self) -> int:
        """-1 until the starting weights are committed."""
        return max(self.round_numbers(), default=-1)

    def sealed_round(self, number: int) -> tuple[Round, str]:
        """Raises FileNotFoundError until it is committed."""
        return read_sealed(self._record(number), Round)

    def round(self, number: int) -> Round:
        return self.sealed_round(number)[0]

    def has_round(self, number: int) -> bool:
        return self._record(number).exists()

    def newest_round(self, known: int | None = None) -> Round | None:
        """Knowing a recent one spares listing them all."""
        number = self.newest_number() if known is None else known
        while self.has_round(number + 1):
            number += 1
        return self.round(number) if number >= 0 else None

    def commit(self, round: Round) -> tuple[Round, str]:
        """A record is never replaced. Returns the one that stands, and its hash."""
        self.lock.require()
        file = self._record(round.number)
        if file.is_remote:
            with suppress(FileExistsError):
                file.create(sealed(round))
        elif not file.exists():  # a file lock is never lost
            file.write_bytes(sealed(round))
        return self.sealed_round(round.number)

    def folder(self, kind: Kind, round: int) -> Location:
        return self.root / kind / f"{round:06d}"

    def read_state(self, kind: Kind, round: Round, info: IslandsInfo, part: int) -> bytes:
        """A part's weights or outer state, as of that round."""
        return read_part(
            self.folder(kind, round.heads[info.parts[part].fragment]), part, getattr(round, kind)
        )

    def _record(self, number: int) -> Location:
        return self.root / "rounds" / f"{number:06d}.json"

    # Pushes

    def push_folder(self, id: str) -> Location:
        return self.root / "pushes" / id

    def announce(self, push: Push) -> None:
        self._manifest(push.id).write_bytes(sealed(push))

    def inbox(self) -> list[str]:
        """The ids of the pushes that wait for a round."""
        return _ids(self.root / "inbox")

    def push(self, id: str) -> Push:
        return read_sealed(self._manifest(id), Push)[0]

    def take_from_inbox(self, id: str) -> None:
        with suppress(OSError):  # the syncer's next look does it
            self._manifest(id).remove()

    def reject(self, id: str, reason: str) -> None:
        write_model(self.root / "rejected" / f"{id}.json", Rejection(reason=reason))
        self.take_from_inbox(id)

    def rejected(self) -> list[str]:
        return _ids(self.root / "rejected")

    def rejection(self, id: str) -> str:
        found = read_model(self.root / "rejected" / f"{id}.json", Rejection)
        return found.reason if found else ""

    # Members

    def member_names(self) -> list[str]:
        return [child.name for child in (self.root / "members").children()]

    def member(self, name: str) -> Member | None:
        return read_model(self._member(name) / "state.json", Member)

    def write_member(self, name: str, member: Member) -> None:
        write_model(self._member(name) / "state.json", member)

    def reading(self, name: str) -> Reading | None:
        return read_model(self._member(name) / "reading.json", Reading)

    def write_reading(self, name: str, reading: Reading) -> None:
        write_model(self._member(name) / "reading.json", reading)

    def member_lock(self, name: str) -> Lock:
        return lock_on(self._member(name))

    def live_members(self) -> list[str]:
        names = self.member_names()
        found = in_threads(lambda name: self.member_lock(name).has_holder(), names)
        return [name for name, is_live in zip(names, found, strict=True) if is_live]

    def _member(self, name: str) -> Location:
        return self.root / "members" / name

    def _manifest(self, id: str) -> Location:
        return self.root / "inbox" / f"{id}.json"


def new_push_id(member: str, step: int, fragment: int) -> str:
    """Each upload has its own, so none can overwrite another."""
    return f"{step:06d}-{fragment}-{uuid4().hex[:8]}-{member}"


def parse_push_id(id: str) -> tuple[str, int, int] | None:
    """Its member, step and fragment."""
    with suppress(ValueError):
        step, fragment, _, member = id.split("-", 3)
        return member, int(step), int(fragment)
    return None


def part_file(folder: Location, part: int, entry: FileEntry) -> Location:
    """Named for its content, so that a late write of a syncer that was replaced spoils nothing."""
    return folder / f"{part}-{entry.sha256[:16]}.safetensors"


def write_part(folder: Location, part: int, content: bytes) -> FileEntry:
    part_file(folder, part, entry := describe_bytes([content])).write_bytes(content)
    return entry


def read_part(folder: Location, part: int, entries: Entries) -> bytes:
    file = part_file(folder, part, entries[part])
    if describe_bytes([content := file.read_bytes()]) != entries[part]:
        raise Damaged(f"{file} does not match its checksum")
    return content


def _ids(folder: Location) -> list[str]:
    return [child.name.removesuffix(".json") for child in folder.children() if child.name.endswith(".json")]
