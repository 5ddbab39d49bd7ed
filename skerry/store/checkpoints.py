"""Checkpoints: folders that count only once their manifest, written last, exists."""

import logging
from collections.abc import Callable, Collection
from contextlib import suppress

from pydantic import BaseModel

from skerry.errors import Damaged, UserError
from skerry.storage.checksums import FileEntry, Files, describe_files
from skerry.storage.documents import numbered, read_model, write_model
from skerry.storage.location import Location

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    policy_version: int
    files: Files


class Checkpoints:
    def __init__(self, root: Location, require_writer: Callable[[], None] = lambda: None) -> None:
        self._root, self._require_writer = root, require_writer

    def folder(self, step: int) -> Location:
        return self._root / f"{step:06d}"

    def steps(self) -> list[int]:
        return [step for step, folder in numbered(self._root) if (folder / _MANIFEST).exists()]

    def manifest(self, step: int) -> Manifest | None:
        return read_model(self.folder(step) / _MANIFEST, Manifest)

    def weights_sha256(self) -> str | None:
        """Of the newest checkpoint, as its manifest has it."""
        for step in self.steps()[-1:]:
            with suppress(Damaged):
                if (manifest := self.manifest(step)) is None:  # a live run has just pruned it
                    return None
                if entry := manifest.files.get("weights.safetensors"):
                    return entry.sha256
            logger.warning("%s is damaged.", self.folder(step) / _MANIFEST)
        return None

    def save(self, step: int, policy_version: int, write: Callable[[Location], Files]) -> None:
        """`write` fills the folder, perhaps from another machine, and says with what."""
        folder = self.folder(step)
        self._delete(folder)
        try:
            manifest = Manifest(step=step, policy_version=policy_version, files=write(folder))
            self._require_writer()
            write_model(folder / _MANIFEST, manifest)
        except BaseException:
            with suppress(OSError):  # the first error is the one to report
                self._delete(folder)  # on a full disk, the space is needed
            raise

    def copy_from(self, other: "Checkpoints", manifest: Manifest) -> None:
        def copy(folder: Location) -> Files:
            other.folder(manifest.step).copy_files_to(folder, manifest.files)
            return manifest.files

        self.save(manifest.step, manifest.policy_version, copy)

    def verified(self, step: int) -> Manifest:
        """The manifest of a checkpoint whose files match it."""
        folder, manifest = self.folder(step), self.manifest(step)
        if manifest is None:
            raise UserError(f"there is no checkpoint {folder}; the steps kept are {self.steps() or 'none'}")
        if manifest.step != step:
            raise Damaged(f"checkpoint {folder} is damaged: {_MANIFEST} is that of step {manifest.step}")
        found = describe_files(folder)
        for name, entry in manifest.files.items():
            if found.get(name) != entry:
                raise Damaged(f"checkpoint {folder} is damaged: {name} {_fault(found.get(name), entry)}")
        return manifest

    def newest_intact(self) -> Manifest | None:
        """Having only damaged checkpoints is an error, since starting over would discard them."""
        steps = self.steps()
        for step, folder in reversed(numbered(self._root)):
            if step not in steps:
                logger.warning("checkpoint %s has no %s, so it does not count.", folder, _MANIFEST)
                continue
            try:
                return self.verified(step)
            except Damaged as error:
                if step == steps[0]:
                    raise UserError(
                        f"{error}, and there is no earlier one. Restore it, or choose another name."
                    ) from error
                logger.warning("%s. Trying the one before.", error)
        return None

    def keep_only(self, steps: Collection[int]) -> None:
        for folder in self._root.children():  # with what a killed save has left
            is_ours = folder.name.isdecimal() or folder.name.endswith(".partial")
            if is_ours and not (folder.name.isdecimal() and int(folder.name) in steps):
                self._delete(folder)

    def _delete(self, folder: Location) -> None:
        self._require_writer()
        (folder / _MANIFEST).remove()
        folder.remove()


def _fault(found: FileEntry | None, written: FileEntry) -> str:
    if found is None:
        return "is missing"
    if found.size != written.size:
        return f"has {found.size} bytes instead of {written.size}"
    return "does not match its checksum"
