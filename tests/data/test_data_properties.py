import csv
import io
import json
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from properties import seeded

from skerry.config.env import EnvConfig
from skerry.data.tasks import load_tasks
from skerry.errors import UserError

ENV = EnvConfig(name="env", data="unused", rewards=["similarity"])
AWKWARD = [*",;|\t\n\"'\\# 0aé語", "\u2028", "\x85", "\x0c", "\0", "\ufeff", '""', "007", "NA", "1e3"]

# In a table, any line ending is read as "\n".
cells = st.lists(st.sampled_from(AWKWARD) | st.characters(codec="utf-8", exclude_characters="\r"), max_size=6)
texts = cells.map("".join)
prompts = texts.filter(str.strip)
chats = st.lists(
    st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "assistant"]), "content": texts}),
    min_size=1,
    max_size=3,
)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)


def rows_of(**columns):
    return st.lists(st.fixed_dictionaries(columns), min_size=1, max_size=4)


def read(file, content):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    tasks = load_tasks(str(file), ENV, "train").tasks
    assert all(task.prompt == task.columns["prompt"] for task in tasks)
    return [task.columns for task in tasks]


@seeded(250)
@given(
    rows=rows_of(prompt=prompts, answer=texts, note=texts),
    columns=st.sampled_from([["prompt"], ["prompt", "answer"], ["note", "answer", "prompt"]]),
    delimiter=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_table_comes_back_as_it_was_written(tmp_path, rows, columns, delimiter, quoting, ending, encoding):
    if len(columns) == 1 and delimiter != "\t":  # a lone column does not show its delimiter
        delimiter = ","
    rows, text = [{column: row[column] for column in columns} for row in rows], io.StringIO()
    writer = csv.DictWriter(text, columns, delimiter=delimiter, quoting=quoting, lineterminator=ending)
    writer.writeheader()
    writer.writerows(rows)
    try:
        found = read(tmp_path / ("t.tsv" if delimiter == "\t" else "t.csv"), text.getvalue().encode(encoding))
    except UserError as error:
        assert delimiter == "\t" and "may be a row or part of a quoted value" in str(error)
    else:
        assert found == rows


@seeded(100)
@given(
    rows=rows_of(prompt=prompts | chats, answer=values),
    layout=st.sampled_from(["lines", "list", "wrapped"]),
    indent=st.sampled_from([None, 2]),
    escaped=st.booleans(),
)
def test_json_comes_back_as_it_was_written(tmp_path, rows, layout, indent, escaped):
    documents = {"lines": rows, "list": [rows], "wrapped": [{"version": 1, "data": rows}]}[layout]
    text = "\n".join(json.dumps(value, indent=indent, ensure_ascii=escaped) for value in documents)
    assert read(tmp_path / ("t.jsonl" if layout == "lines" else "t.json"), text) == rows


@seeded(50)
@given(
    rows=rows_of(prompt=prompts, day=st.none() | st.dates(), count=st.integers(-(2**63), 2**63 - 1))
    | rows_of(prompt=chats, answer=st.lists(texts, max_size=2)),
    group=st.integers(1, 4),
)
def test_parquet_comes_back_as_it_was_written(tmp_path, rows, group):
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), buffer, row_group_size=group)
    assert read(tmp_path / "t.parquet", buffer.getvalue().to_pybytes()) == rows


PIECES = [*AWKWARD, *"{}[]:\r", "prompt", '"prompt"', "prompt\n", "prompt,a\n", "prompt\ta\n", "sep=", "null"]
PIECES += ['{"prompt": ', '[{"role": "user", "content": ', '"a"', "}]}", '"tool_calls": 1', "NaN"]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json"])
@seeded(300)
@given(pieces=st.lists(st.sampled_from(PIECES), max_size=12))
def test_any_text_gives_prompts_or_a_message(tmp_path, suffix, pieces):
    with suppress(UserError):
        rows = read(tmp_path / f"t.{suffix}", "".join(pieces))
        assert rows and all(row["prompt"] and isinstance(row["prompt"], str | list) for row in rows)
