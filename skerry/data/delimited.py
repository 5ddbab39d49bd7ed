"""CSV and TSV. Every value stays the text that the file has."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from skerry.config.paths import data_format
from skerry.data.columns import column_key, require_distinct
from skerry.errors import UserError

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
_TOO_FEW = "each line below the header is a row with every column, and a value with a line break needs quotes"
# A spreadsheet's label, and after it nothing but numbers. Cells are joined by tabs.
_TOTALS = re.compile(r"\s*((grand |sub)?totals?|sum):? *\t[\W\d]*", re.IGNORECASE)
_WHOLE_LINES = re.compile(r"(?s:.{1,65536}).*\n?")

Record = tuple[int, list[str]]  # a first line's number, and cells


def read_delimited(text: str, needed: Sequence[str], name: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Rows with their places. The delimiter is the one under which the header has the `needed` columns."""
    csv.field_size_limit(2**31 - 1)
    wanted = set(map(column_key, needed))
    delimiter, header_line, header = _find_header(text, wanted, name)
    require_distinct(filter(str.strip, header), name)
    if header and not wanted <= {_header_key(cell.strip()) for cell in header}:
        # For the caller to name what is missing. Rows that do not fit such a header are not the cause.
        yield f"line {header_line}", {cell.strip(): "" for cell in header if cell.strip()}
        return
    # A header written as "a, b" shows that the space after a delimiter belongs to no value.
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    dialect: dict[str, object] = {"skipinitialspace": spaced and delimiter != "\t", "strict": True}
    if delimiter == "\t" and not _uses_quoting(text, len(header), name):
        dialect["quoting"] = csv.QUOTE_NONE
    records = _records(text, delimiter, name, **dialect)
    header = next((cells for line, cells in records if line >= header_line), header)
    named = [(cell.strip(), index) for index, cell in enumerate(header) if cell.strip()]
    keys = list(map(_header_key, header))
    width = named[-1][1] + 1 if named else 0
    line, cells = 0, list[str]()
    for line, cells in records:
        if _header_key(min(cells, key=len)) in keys:  # a quick sign that two files may have been joined
            if (again := list(map(_header_key, cells))) == keys:
                continue
            if sorted(again) == sorted(keys):
                raise UserError(f"{name} line {line} repeats the header, with the columns in another order")
        # With one column, a delimiter at a line's end is more likely the prompt's own comma.
        if len(cells) != width and (len(cells) < width or len(header) == 1 or "".join(cells[width:]).strip()):
            advice = _TOO_FEW if len(cells) < width else f"a value that holds {delimiter!r} needs quotes"
            raise UserError(
                f"{name} line {line} has {len(cells)} cells, but the header has {width}; {advice}"
            )
        yield f"line {line}", {column: cells[index] for column, index in named}
    # A label that other rows start with too, as in a column of operations, is a value like any other.
    alike = (other for _, other in _records(text, delimiter, name, **dialect) if other[0] == cells[0])
    if width > 1 and _TOTALS.fullmatch("\t".join(cells)) and len(list(alike)) == 1:
        raise UserError(
            f"{name} line {line} looks like a row of totals; remove it, or move it up if it is a task"
        )


def _header_key(cell: str) -> str:
    """A joined file's BOM stands before the opening quote, so the quotes are read as text."""
    return column_key(cell.strip('\ufeff"'))


def _records(text: str, delimiter: str, name: str, **dialect: object) -> Iterator[Record]:
    """The records that are not blank."""
    # In pieces, since a StringIO takes four bytes for each character.
    lines = chain.from_iterable(io.StringIO(piece[0]) for piece in _WHOLE_LINES.finditer(text))
    reader = csv.reader(lines, delimiter=delimiter, **dialect)  # type: ignore[arg-type]
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name} line {line} has a quote that is not closed or doubled ({error})") from None


def _uses_quoting(text: str, width: int, name: str) -> bool:
    """Some programs quote TSV as they do CSV, and others write a quote like any character."""
    if not (text.startswith('"') or '\n"' in text or '\t"' in text):
        return False
    raw = _records(text, "\t", name, quoting=csv.QUOTE_NONE)
    try:
        starts = {line for line, _ in _records(text, "\t", name, strict=True)}
    except UserError:
        if any(cell[:1] == cell[-1:] == '"' and '""' in cell[1:-1] for _, cells in raw for cell in cells):
            raise
        return False
    doubtful = None
    for line, cells in raw:
        if width == 1 or len(cells) != width:
            return True
        doubtful = doubtful or (line not in starts and line)
    if doubtful:
        raise UserError(
            f"{name} line {doubtful} may be a row or part of a quoted value; save the file as CSV or JSONL"
        )
    return True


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
    if not found:
        first = [(",", line, cells) for line, cells in islice(_records(text, ",", name), 1)]
        return min(fallbacks or first or [(",", 0, [])], key=lambda option: (option[1], -len(option[2])))
    best = min(found, key=lambda option: (option[1], -len(option[2])))
    if len(best[2]) == 1 and data_format(name) == ".tsv":
        return "\t", *best[1:]
    return best
