"""Checkpoints: folders that count only once their manifest, written last, exists."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from skerry.errors import UserError
from skerry.store.files import numbered, read_model, remove, sync, write_model

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"


class FileEntry(BaseModel):
    size: int
    sha256: str


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    policy_version: int
    files: dict[str, FileEntry]


class Checkpoints:
    def __init__(self, root: Path) -> None:
        self._root = root

    def folder(self, step: int) -> Path:
        return self._root / f"{step:06d}"

    def steps(self) -> list[int]:
        return [step for step, folder in numbered(self._root) if (folder / _MANIFEST).exists()]

    def manifest(self, step: int) -> Manifest | None:
        return read_model(self.folder(step) / _MANIFEST, Manifest)

    def save(self, step: int, policy_version: int, write: Callable[[Path], object]) -> None:
        folder = self.folder(step)
        self._delete(folder)
        folder.mkdir(parents=True)
        try:
            write(folder)
            files = _describe_files(folder, sync_them=True)
            sync(self._root)
            write_model(folder / _MANIFEST, Manifest(step=step, policy_version=policy_version, files=files))
        except BaseException:
            self._delete(folder)  # on a full disk, the space is needed
            raise

    def copy_from(self, other: "Checkpoints", manifest: Manifest) -> None:
        def copy(folder: Path) -> None:
            for name in manifest.files:
                shutil.copyfile(other.folder(manifest.step) / name, folder / name)

        self.save(manifest.step, manifest.policy_version, copy)

    def verified(self, step: int) -> Manifest:
        """The manifest of a checkpoint whose files match it."""
        folder, manifest = self.folder(step), self.manifest(step)
        if manifest is None:
            raise UserError(f"there is no checkpoint {folder}; the steps kept are {self.steps() or 'none'}")
        found = _describe_files(folder, sync_them=False)
        for name, entry in manifest.files.items():
            if found.get(name) != entry or Path(name).name != name:
                raise UserError(f"checkpoint {folder} is damaged: {name} does not match its checksum")
        return manifest

    def newest_intact(self) -> Manifest | None:
        """Having only damaged checkpoints is an error, since starting over would discard them."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return self.verified(step)
            except UserError as error:
                if step == steps[0]:
                    raise UserError(f"{error}, and there is no earlier one") from error
                logger.warning("%s. Trying the one before.", error)
        return None

    def keep_only(self, steps: Collection[int]) -> None:
        for step, folder in numbered(self._root):
            if step not in steps:
                self._delete(folder)

    @staticmethod
    def _delete(folder: Path) -> None:
        remove(folder / _MANIFEST)
        remove(folder)


def _describe_files(folder: Path, sync_them: bool) -> dict[str, FileEntry]:
    def entry(path: Path) -> FileEntry:
        with path.open("rb") as file:
            return FileEntry(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())

    paths = sorted(path for path in folder.iterdir() if path.is_file() and path.name != _MANIFEST)
    with ThreadPoolExecutor() as threads:
        synced = threads.map(sync, paths if sync_them else [])
        entries = dict(zip((path.name for path in paths), threads.map(entry, paths), strict=True))
        list(synced)
    return entries
