"""A file or folder, local or on S3. A write leaves the old state or the new one, even if it is killed."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

import fsspec

from skerry.errors import UserError
from skerry.storage import s3

T = TypeVar("T")
R = TypeVar("R")

_S3 = "s3://"
_REMOTE_BLOCK_BYTES = 2**25
_LOCAL_BLOCK_BYTES = 2**18  # which stay in the processor's cache until they are hashed
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)


def in_threads(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(function, items))


class Location:
    """Names are never taken for patterns, and no listing is remembered, so others' writes show at once."""

    def __init__(self, where: "str | os.PathLike[str] | Location") -> None:
        text = str(where)
        self.is_remote = text.startswith(_S3)
        if "://" in text and not (self.is_remote and text.strip("/") != "s3:"):
            raise UserError(f"{text} is neither a folder nor s3://BUCKET/PREFIX")
        text = os.path.expanduser(text)  # noqa: PTH111 (pathlib's raises for a ~name that is no user's)
        self._text = text.rstrip("/") if self.is_remote else str(Path(text).absolute())

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Location({self._text!r})"

    def __fspath__(self) -> str:
        if self.is_remote:
            raise TypeError(f"{self} is not on this machine")
        return self._text

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self._text}/{name}")

    @property
    def name(self) -> str:
        return self._text.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(self._text.rpartition("/")[0] or "/")

    def exists(self) -> bool:
        if self.is_remote:
            return bool(self._call("exists"))
        with _unless_absent(), suppress(PermissionError):  # fsspec says no after any error
            return bool(Path(self).stat())
        return False

    def children(self) -> list["Location"]:
        with suppress(FileNotFoundError, NotADirectoryError):
            prefix = self._prefix
            names = {entry.removeprefix(prefix) for entry in self._call("ls", detail=False)}
            return [self / name for name in sorted(names) if name and "/" not in name]
        return []

    def files(self) -> dict[str, dict[str, Any]]:
        """Every file below it by its relative name, with its `size` and, on S3, its `ETag`."""
        if not self.is_remote:
            return dict(sorted(_files_below(Path(self))))
        with suppress(FileNotFoundError):
            prefix = self._prefix
            found = sorted(self._call("find", detail=True).items())
            return {n.removeprefix(prefix): i for n, i in found if n.startswith(prefix) and n[-1] != "/"}
        return {}

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return bytes(self._call("cat_file", start=start, end=end))

    def size(self) -> int:
        return int(self._call("size")) if self.is_remote else Path(self).stat().st_size  # of a link's target

    def blocks(self) -> Iterator[bytes]:
        if self.is_remote:
            for start in range(0, self.size(), _REMOTE_BLOCK_BYTES):
                yield self.read_bytes(start, start + _REMOTE_BLOCK_BYTES)
            return
        with Path(self).open("rb") as file:
            while block := file.read(_LOCAL_BLOCK_BYTES):
                yield block

    def write_bytes(self, content: bytes, durable: bool = True) -> None:
        if self.is_remote:
            self._call("pipe_file", content)
        else:
            self._land(lambda partial: partial.write_bytes(content), durable)

    def create(self, content: bytes) -> None:
        """Of two creators on S3, one gets FileExistsError."""
        self._call("pipe_file", content, mode="create")

    def copy_to(self, target: "Location", durable: bool = True) -> None:
        """A copy on scratch need not be `durable`, which spares waiting for the disk."""
        if not target.is_remote:
            target._land(lambda partial: self._call("get_file", str(partial)), durable)
        elif self.is_remote:
            self._call("cp_file", str(target), block=s3.part_bytes(self.size(), is_copy=True))
        else:
            s3.call(str(target), "put_file", self._text, str(target), chunksize=s3.part_bytes(self.size()))

    def remove(self) -> None:
        if self.is_remote:
            in_threads(lambda file: file._call("rm_file"), [self / name for name in self.files()] or [self])
        elif Path(self).is_dir() and not Path(self).is_symlink():
            shutil.rmtree(self)
        else:
            Path(self).unlink(missing_ok=True)

    @contextmanager
    def replacing(self, is_ours: bool = True) -> Iterator[Path]:
        """An empty local folder, whose files take the place of this folder's once the block has ended.

        Nothing is ever removed from a folder that is not ours, so it has to be empty.
        """
        if self.is_remote:
            with tempfile.TemporaryDirectory(prefix="skerry-") as scratch:
                with _naming(scratch):
                    yield Path(scratch)
                if is_ours:
                    self.remove()
                elif self.children():
                    raise UserError(f"{self} is not an empty folder")
                Location(scratch).copy_files_to(self)
            return
        partial = self.parent / f".{self.name}.partial"
        partial.remove()
        Path(partial).mkdir(parents=True)
        try:
            with _naming(self):
                yield Path(partial)
                in_threads(_sync, [*Path(partial).iterdir(), partial])
            if is_ours:
                self.remove()
            Path(partial).rename(self)
            _sync(self.parent)
        finally:
            partial.remove()  # on a full disk, the space is needed

    @contextmanager
    def fetched(self, names: Iterable[str] | None = None) -> Iterator[Path]:
        """This folder on this machine, for as long as the block lasts."""
        if not self.is_remote:
            yield Path(self)
            return
        with tempfile.TemporaryDirectory(prefix="skerry-") as scratch:
            self.copy_files_to(Location(scratch), names, durable=False)
            yield Path(scratch)

    def copy_files_to(
        self, target: "Location", names: Iterable[str] | None = None, durable: bool = True
    ) -> None:
        names = list(self.files() if names is None else names)
        if outside := [name for name in names if ".." in name.split("/")]:  # which S3 allows in a key
            raise UserError(f"{self} holds a file that is named to lie outside it: {outside[0]}")
        in_threads(lambda name: (self / name).copy_to(target / name, durable), names)

    def _land(self, write: Callable[[Path], object], durable: bool = True) -> None:
        Path(self.parent).mkdir(parents=True, exist_ok=True)
        partial = Path(self.parent, f".{self.name}.{uuid4().hex[:8]}.partial")
        try:
            with _naming(self):
                write(partial)
                if durable:
                    _sync(partial)
            partial.replace(self)
        finally:
            partial.unlink(missing_ok=True)
        if durable:
            _sync(self.parent)

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        if self.is_remote:
            return s3.call(self._text, method, self._text, *arguments, **keywords)
        return getattr(fsspec.filesystem("file"), method)(self._text, *arguments, **keywords)

    @property
    def _prefix(self) -> str:
        """Of the names that fsspec lists below it."""
        return self._text.removeprefix(_S3).rstrip("/") + "/"


@contextmanager
def _unless_absent() -> Iterator[None]:
    """Any other error says nothing about what is there, and to take it for absence would lose that."""
    try:
        yield
    except OSError as error:
        if error.errno not in _ABSENT:
            raise


def _files_below(folder: Path, prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """fsspec's walk leaves out a folder that it fails to list."""
    with _unless_absent(), os.scandir(folder) as entries:
        for entry in entries:
            with _unless_absent():
                if entry.is_dir(follow_symlinks=False):
                    yield from _files_below(Path(entry), f"{prefix}{entry.name}/")
                elif entry.is_file():
                    yield prefix + entry.name, {"size": entry.stat().st_size}


@contextmanager
def _naming(place: object) -> Iterator[None]:
    """A failed write names no file, and safetensors and tokenizers do not raise it as an OSError."""
    try:
        yield
    except OSError as error:
        if error.errno and error.filename is None:
            error.filename = str(place)
        raise
    except Exception as error:
        if isinstance(error, UserError) or not (found := re.search(r"\(os error (\d+)\)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1])), str(place)) from error


def _sync(path: os.PathLike[str]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
