"""CSV and TSV. Every value stays the text that the file has."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from skerry.data.columns import column_key, require_distinct
from skerry.errors import UserError

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20

Record = tuple[int, list[str]]  # a first line's number, and cells


def read_delimited(text: str, needed: Sequence[str], name: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Rows with their places. The delimiter is the one under which the header has the `needed` columns."""
    csv.field_size_limit(2**31 - 1)
    delimiter, header_line, header = _find_header(text, {column_key(column) for column in needed}, name)
    require_distinct(filter(str.strip, header), name)
    # A header written as "a, b" shows that the space after a delimiter belongs to no value.
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    if delimiter == "\t":
        records = _tab_records(text, len(header), name)
    else:
        records = list(_records(text, delimiter, name, skipinitialspace=spaced, strict=True))
    header = next((cells for line, cells in records if line == header_line), header)
    keys = [column_key(cell) for cell in header]
    width = max((index + 1 for index, key in enumerate(keys) if key), default=0)
    for line, cells in records:
        if line <= header_line or (column_key(cells[0]) == keys[0] and list(map(column_key, cells)) == keys):
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            raise UserError(
                f"{name} line {line} has {len(cells)} cells, but the header has {width}; "
                f"a value that holds {delimiter!r} or a line break needs quotes"
            )
        yield f"line {line}", {c.strip(): v for c, v in zip(header, cells, strict=False) if c.strip()}


def _records(text: str, delimiter: str, name: str, **dialect: object) -> Iterator[Record]:
    """The records that are not blank."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, **dialect)  # type: ignore[arg-type]
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name} line {line} has a quote that is not closed or doubled ({error})") from None


def _tab_records(text: str, width: int, name: str) -> list[Record]:
    """Some programs quote TSV as they do CSV, and others write a quote like any character."""
    raw = list(_records(text, "\t", name, quoting=csv.QUOTE_NONE))
    try:
        quoted = list(_records(text, "\t", name, strict=True))
    except UserError:
        if any(re.fullmatch(r'".*"".*"', cell) for _, cells in raw for cell in cells):
            raise
        return raw
    if width > 1 and len(raw) > len(quoted) and all(len(cells) == width for _, cells in raw):
        starts = {line for line, _ in quoted}
        line = next(line for line, _ in raw if line not in starts)
        raise UserError(
            f"{name} line {line} may be a row or part of a quoted value; save the file as CSV or JSONL"
        )
    return quoted


def _find_header(text: str, needed: set[str], name: str) -> tuple[str, int, list[str]]:
    declared = re.match(r'"?sep=(.)"?\n', text)  # as Excel writes it
    found, fallbacks = [], []
    for delimiter in declared[1] if declared else _DELIMITERS:
        for line, cells in islice(_records(text[: 2**20], delimiter, name), _TITLE_LINES):
            if needed <= {column_key(cell) for cell in cells}:
                found.append((delimiter, line, cells))
                break
            # Only a title or a comment may stand above the header.
            if not (sum(map(bool, cells)) == 1 or cells[0].startswith("#")):
                fallbacks.append((delimiter, line, cells))
                break
    if not found:  # the caller will list this header's columns
        first = [(",", line, cells) for line, cells in islice(_records(text, ",", name), 1)]
        return min(fallbacks or first or [(",", 0, [])], key=lambda option: (option[1], -len(option[2])))
    best = min(found, key=lambda option: (option[1], -len(option[2])))
    if len(best[2]) == 1 and ".tsv" in name.lower():
        return "\t", *best[1:]
    return best
