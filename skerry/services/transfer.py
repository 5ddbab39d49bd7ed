"""Moving published weights through the store: only what has changed, without loss, checked by hash."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from skerry.errors import UserError
from skerry.storage.checksums import Files, describe_files
from skerry.storage.documents import read_model, write_model
from skerry.storage.location import Location, in_threads

_MANIFEST = "shipment.json"
_CHUNK_WORDS = 2**22
_MOST_CHANGED = 0.25  # of a file's words; beyond that a patch saves less than it costs
_PATCH = pa.schema({"position": pa.int64(), "difference": pa.int32()})


class Shipment(BaseModel):
    """A publish folder's files, each whole or as a patch to the folder of version `base`."""

    version: int
    base: int | None
    files: Files
    patched: list[str]
    probe_logprobs: list[float]


class Mismatch(UserError):
    """The rebuilt weights are not the trainer's."""


class Sender:
    """Keeps the last folder, to compare the next with and for a replica that starts late."""

    def __init__(self) -> None:
        self._last: tuple[Path, Shipment] | None = None

    def send(self, folder: Path, version: int, probe_logprobs: list[float], target: Location) -> int:
        """Takes the folder over. Returns the bytes that a replica has to fetch."""
        files, patches = describe_files(Location(folder)), folder.with_suffix(".patches")
        shutil.rmtree(patches, ignore_errors=True)
        patches.mkdir()
        old, before = self._last or (folder, None)
        names = [
            n
            for n, entry in files.items()
            if before and n in before.files and before.files[n].size == entry.size
        ]
        made = in_threads(lambda name: _write_patch(old / name, folder / name, patches / name), names)
        patched = [name for name, is_made in zip(names, made, strict=True) if is_made]
        base = before.version if before and patched else None
        shipment = Shipment(
            version=version, base=base, files=files, patched=patched, probe_logprobs=probe_logprobs
        )
        size = _ship(shipment, folder, patches, target)
        shutil.rmtree(patches)
        if old != folder:
            shutil.rmtree(old)
        self._last = folder, shipment
        return size

    def send_whole(self, target: Location) -> int:
        assert self._last is not None
        folder, shipment = self._last
        return _ship(shipment.model_copy(update={"base": None, "patched": []}), folder, folder, target)


class Receiver:
    def __init__(self) -> None:
        self._last: tuple[Path, int] | None = None

    def rebuild(self, source: Location, folder: Path) -> list[float]:
        """Returns the trainer's logprobs for the probe. The last folder must stay until this has returned."""
        shipment = read_model(source / _MANIFEST, Shipment)
        if shipment is None:
            raise FileNotFoundError(f"{source} holds no published weights")
        old, version = self._last or (folder, None)
        if shipment.base not in (None, version):
            raise Mismatch(f"{source} patches version {shipment.base}, which this replica does not have")
        shutil.rmtree(folder, ignore_errors=True)
        source.copy_files_to(Location(folder), shipment.files, durable=False)
        try:
            in_threads(lambda name: _apply_patch(old / name, folder / name), shipment.patched)
            is_intact = describe_files(Location(folder)) == shipment.files
        except (pa.ArrowException, IndexError, KeyError, OSError):
            is_intact = False
        if not is_intact:
            raise Mismatch(f"the weights rebuilt from {source} do not have the trainer's checksums")
        self._last = folder, shipment.version
        return shipment.probe_logprobs


def _ship(shipment: Shipment, folder: Path, patches: Path, target: Location) -> int:
    sources = [Location((patches if name in shipment.patched else folder) / name) for name in shipment.files]
    in_threads(lambda source: source.copy_to(target / source.name, durable=False), sources)
    write_model(target / _MANIFEST, shipment)
    return sum(source.size() for source in sources) + len(shipment.model_dump_json(indent=1))


def _write_patch(old: Path, new: Path, patch: Path) -> bool:
    """The 16-bit words that differ. A small update moves few bfloat16 weights, and those by a step or two."""
    if new.suffix != ".safetensors":
        return False
    before, after = (np.memmap(file, np.int16, "r") for file in (old, new))
    options = {"use_dictionary": ["difference"], "column_encoding": {"position": "DELTA_BINARY_PACKED"}}
    changed = 0
    with pq.ParquetWriter(patch, _PATCH, compression="zstd", write_statistics=False, **options) as writer:
        for start in range(0, len(after), _CHUNK_WORDS):
            difference = after[start : start + _CHUNK_WORDS] - before[start : start + _CHUNK_WORDS]
            places = np.flatnonzero(difference != 0)
            changed += len(places)
            if changed > _MOST_CHANGED * min(len(after), start + 4 * _CHUNK_WORDS):
                return False
            writer.write_table(pa.table([places + start, difference[places]], schema=_PATCH))
    return True


def _apply_patch(old: Path, file: Path) -> None:
    """`file` holds the patch, and is replaced by the result."""
    patch = pq.ParquetFile(pa.BufferReader(file.read_bytes()))
    shutil.copyfile(old, file)
    words = np.memmap(file, np.int16, "r+")
    for rows in patch.iter_batches(_CHUNK_WORDS, use_threads=False):
        words[rows["position"].to_numpy()] += rows["difference"].to_numpy().astype(np.int16)
