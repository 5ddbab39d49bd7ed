"""Rows from each kind of source."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

import fsspec
import pyarrow
import pyarrow.parquet

from skerry.config.paths import DATA_FORMATS, data_format
from skerry.config.sources import DataSource, GymData, HubData, TasksetData
from skerry.data.delimited import read_delimited
from skerry.data.generated import gym_rows, taskset_rows
from skerry.errors import UserError, describe

Rows = Iterable[tuple[str, Any]]  # each with its place, such as "line 7"

_SPACE = re.compile(r"[\s\ufeff]*")


def source_name(source: DataSource) -> str:
    if isinstance(source, GymData):
        return f"reasoning-gym's {source.reasoning_gym}"
    if isinstance(source, TasksetData):
        return f"the taskset {source.taskset}"
    return source.hub if isinstance(source, HubData) else source


def read_rows(source: DataSource, needed: Sequence[str], default_split: str) -> Rows:
    if isinstance(source, GymData):
        return _numbered(gym_rows(source, default_split))
    if isinstance(source, TasksetData):
        return _numbered(taskset_rows(source))
    if isinstance(source, HubData):
        return _numbered(_read_hub(source, default_split))
    if (kind := data_format(source)) not in DATA_FORMATS:
        raise UserError(f"{source}: a data file's name must end in one of {', '.join(DATA_FORMATS)}")
    content = _read_bytes(source)
    if kind == ".parquet":
        try:
            return _numbered(pyarrow.parquet.read_table(pyarrow.BufferReader(content)).to_pylist())
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"{source} is not a Parquet file ({describe(error)})") from error
    try:
        text = TextIOWrapper(BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{source} line {line} is not UTF-8 text; save the file as UTF-8") from None
    return read_delimited(text, needed, source) if kind in (".csv", ".tsv") else _read_json(text, source)


def _numbered(rows: Iterable[Any]) -> Rows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _read_bytes(source: str) -> bytes:
    try:
        # Not fsspec.open, which takes the brackets in "data [1].csv" for a pattern.
        files, path = fsspec.url_to_fs(source) if "://" in source else (fsspec.filesystem("file"), source)
        files.invalidate_cache()  # or a listing from before hides the file, or gives its old size
        with files.open(path, compression="gzip" if Path(source).suffix.lower() == ".gz" else None) as file:
            return file.read()
    except FileNotFoundError:
        raise UserError(f"the data file {source} does not exist") from None
    except Exception as error:  # each file system has its own exceptions
        raise UserError(f"{source} cannot be read ({describe(error)})") from error


def _read_hub(source: HubData, default_split: str) -> list[dict[str, Any]]:
    import datasets

    split = source.split or default_split
    try:
        return datasets.load_dataset(
            source.hub, source.subset, split=split, revision=source.revision
        ).to_list()
    except Exception as error:
        raise UserError(
            f"{source.hub} is not a file, and the hub data set of that name could not be loaded "
            f"({describe(error)})"
        ) from error


def _read_json(text: str, name: str) -> Rows:
    """Objects one after another, or one list of them, whichever suffix the file has."""
    values = list(_json_values(text, name))
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, dict):  # {"data": [...]}, unless that list is one row's chat messages
        lists = [v for v in whole.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        if len(lists) == 1 and "role" not in lists[0][0] and name.lower().endswith((".json", ".json.gz")):
            whole = lists[0]
    return _numbered(whole) if isinstance(whole, list) else values


def _json_values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    decode = json.JSONDecoder().raw_decode
    line, start, end = 1, 0, 0
    while (next_start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", start, next_start)
        start = next_start
        try:
            value, end = decode(text, start)
        except json.JSONDecodeError as error:
            # A row that is cut short is noticed only where the next one starts.
            is_cut_short = text[start] == "{" and "\n" not in text[start : error.pos].rstrip()
            at = line if is_cut_short else error.lineno
            raise UserError(f"{name} line {at} is not valid JSON ({error.msg})") from None
        except (RecursionError, ValueError) as error:
            raise UserError(f"{name} line {line} cannot be read ({describe(error)})") from None
        yield f"line {line}", value
