"""Sizes and checksums of files."""

import hashlib
from collections.abc import Iterable

from pydantic import BaseModel

from skerry.storage.location import Location, in_threads


class FileEntry(BaseModel):
    size: int
    sha256: str


Files = dict[str, FileEntry]


def describe_bytes(blocks: Iterable[bytes]) -> FileEntry:
    hashed, size = hashlib.sha256(), 0
    for block in blocks:
        hashed.update(block)
        size += len(block)
    return FileEntry(size=size, sha256=hashed.hexdigest())


def describe_files(folder: Location) -> Files:
    names = list(folder.files())
    return dict(zip(names, in_threads(lambda n: describe_bytes((folder / n).blocks()), names), strict=True))
