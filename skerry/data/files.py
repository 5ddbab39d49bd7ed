"""Rows from each kind of source."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import fsspec

from skerry.config.parsing import JSON, decode, json_problem, parser_problem
from skerry.config.paths import DATA_FORMATS, data_format
from skerry.config.sources import DataSource, GymData, HubData, TasksetData
from skerry.data.columns import column_key, require_distinct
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
    if kind == ".parquet":
        return _numbered(_read_parquet(_read_bytes(source), source))
    read = read_delimited if kind in (".csv", ".tsv") else _read_json
    return read(decode(_read_bytes(source), source), needed, source)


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


def _read_parquet(content: bytes, name: str) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{name} is not a Parquet file ({describe(error)})") from error
    require_distinct(file.schema_arrow.names, name)
    try:
        for batch in file.iter_batches(4096):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError, OverflowError, LookupError, ValueError) as error:
        raise UserError(f"{name} cannot be read ({describe(error)})") from error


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


def _read_json(text: str, needed: Sequence[str], name: str) -> Rows:
    """Objects one after another, or one list of them, whichever suffix the file has."""
    values = _json_values(text, name)
    first = list(islice(values, 2))
    whole = first[0][1] if len(first) == 1 else None
    if isinstance(whole, dict) and data_format(name) == ".json":
        whole = _unwrapped(whole, set(map(column_key, needed)), name)
    return _numbered(whole) if isinstance(whole, list) else chain(first, values)


def _unwrapped(whole: dict[str, Any], needed: set[str], name: str) -> Any:
    """The list in {"data": [...]}, unless the object is itself a row that has a list."""

    def is_row(table: dict[str, Any]) -> bool:
        return needed <= set(map(column_key, table))

    lists = {key: v for key, v in whole.items() if isinstance(v, list) and v and isinstance(v[0], dict)}
    of_rows = [key for key, items in lists.items() if is_row(items[0])]
    if len(of_rows) > 1:
        raise UserError(
            f"{name} has rows under {of_rows[0]!r} and under {of_rows[1]!r}; give each list a file"
        )
    if not (of_rows or is_row(whole)):  # for the caller to list the columns of
        of_rows = [key for key, items in lists.items() if "role" not in items[0]]
    return lists[of_rows[0]] if len(of_rows) == 1 else whole


def _json_values(text: str, name: str) -> Iterator[tuple[str, Any]]:
    line, start, end = 1, 0, 0
    while (next_start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", start, next_start)
        start = next_start
        try:
            value, end = JSON.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A row that is cut short is noticed only where the next one starts.
            is_cut_short = text[start] == "{" and "\n" not in text[start : error.pos].rstrip()
            at = line if is_cut_short else error.lineno
            raise UserError(f"{name} line {at} is not valid JSON ({json_problem(error)})") from None
        except (RecursionError, ValueError) as error:
            raise UserError(f"{name}, in what starts on line {line}: {parser_problem(error)}") from None
        yield f"line {line}", value
