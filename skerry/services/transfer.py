"""Moving published weights through the store: only what has changed, without loss, checked by hash."""

import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from skerry.errors import UserError
from skerry.storage.checksums import FileEntry, Files, describe_bytes, describe_files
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
        patches, names = folder.with_suffix(".patches"), list(Location(folder).files())
        shutil.rmtree(patches, ignore_errors=True)
        patches.mkdir()
        old, before = self._last or (folder, None)
        with ThreadPoolExecutor(1) as thread:
            hashing = thread.submit(describe_files, Location(folder))
            made = in_threads(lambda n: before and _write_patch(old / n, folder / n, patches / n), names)
            patched = [name for name, is_made in zip(names, made, strict=True) if is_made]
            size = _copy([(patches if name in patched else folder) / name for name in names], target)
        shipment = Shipment(
            version=version,
            base=before.version if before and patched else None,
            files=hashing.result(),
            patched=patched,
            probe_logprobs=probe_logprobs,
        )
        size += _announce(shipment, target)
        shutil.rmtree(patches)
        if old != folder:
            shutil.rmtree(old)
        self._last = folder, shipment
        return size

    def send_whole(self, target: Location) -> int:
        assert self._last is not None
        folder, shipment = self._last
        size = _copy([folder / name for name in shipment.files], target)
        return size + _announce(shipment.model_copy(update={"base": None, "patched": []}), target)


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

        def rebuilt(name: str) -> FileEntry:
            if name in shipment.patched:
                return _apply_patch(old / name, folder / name)
            return describe_bytes(Location(folder / name).blocks())

        try:
            is_intact = in_threads(rebuilt, shipment.files) == list(shipment.files.values())
        except (pa.ArrowException, IndexError, KeyError, OSError):
            is_intact = False
        if not is_intact:
            raise Mismatch(f"the weights rebuilt from {source} do not have the trainer's checksums")
        self._last = folder, shipment.version
        return shipment.probe_logprobs


def _copy(files: list[Path], target: Location) -> int:
    in_threads(lambda file: Location(file).copy_to(target / file.name, durable=False), files)
    return sum(file.stat().st_size for file in files)


def _announce(shipment: Shipment, target: Location) -> int:
    write_model(target / _MANIFEST, shipment)
    return len(shipment.model_dump_json(indent=1))


def _write_patch(old: Path, new: Path, patch: Path) -> bool:
    """The 16-bit words that differ. A small update moves few bfloat16 weights, and those by a step or two."""
    if new.suffix != ".safetensors" or not old.exists() or old.stat().st_size != new.stat().st_size:
        return False
    before, after = (np.memmap(file, np.int16, "r") for file in (old, new))
    chunks = [slice(start, start + _CHUNK_WORDS) for start in range(0, len(after), _CHUNK_WORDS)]
    # Counting costs far less than encoding, which would be in vain for float32.
    counts = accumulate(np.count_nonzero(after[chunk] != before[chunk]) for chunk in chunks)
    for chunk, changed in zip(chunks, counts, strict=True):
        if changed > _MOST_CHANGED * min(len(after), chunk.start + 4 * _CHUNK_WORDS):
            return False
    options = {"use_dictionary": ["difference"], "column_encoding": {"position": "DELTA_BINARY_PACKED"}}
    with pq.ParquetWriter(patch, _PATCH, compression="zstd", write_statistics=False, **options) as writer:
        for chunk in chunks:
            places = np.flatnonzero(after[chunk] != before[chunk])
            rows = pa.table([places, after[chunk][places] - before[chunk][places]], schema=_PATCH)
            writer.write_table(rows, row_group_size=_CHUNK_WORDS)
    return True


def _apply_patch(old: Path, file: Path) -> FileEntry:
    """`file` holds the patch, with a row group for each chunk. It is replaced by the result, in one pass."""
    patch = pq.ParquetFile(pa.BufferReader(file.read_bytes()))

    def written() -> Iterator[bytes]:
        with old.open("rb") as source, file.open("wb") as target:
            for number in range(patch.num_row_groups):
                rows, words = patch.read_row_group(number), np.fromfile(source, np.int16, _CHUNK_WORDS)
                words[rows["position"].to_numpy()] += rows["difference"].to_numpy().astype(np.int16)
                target.write(content := words.tobytes())
                yield content

    return describe_bytes(written())
