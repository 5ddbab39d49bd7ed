import gc
import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
from moto.server import ThreadedMotoServer

from skerry.config.load import load_config
from skerry.data.tasks import load_tasks
from skerry.errors import UserError

ROWS = [{"prompt": 'Say "é", twice;\nplease', "answer": "007"}, {"prompt": "NA", "answer": "1.50"}]
CSV = 'prompt,answer\n"Say ""é"", twice;\nplease",007\nNA,1.50\n'
SEMICOLONS = 'prompt;answer\n"Say ""é"", twice;\nplease";007\nNA;1.50\n'
CHAT = [{"role": "user", "content": "Hi"}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(name, content=None, **settings):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    overrides = {f"envs.0.{key}": value for key, value in ({"data": name} | settings).items()}
    (env,) = load_config("config.toml", overrides).envs
    return load_tasks(env.data, env, "train").tasks


def parquet(rows):
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows) if isinstance(rows, list) else rows, buffer)
    return buffer.getvalue().to_pybytes()


FORMS = {
    "plain.csv": CSV,
    "excel.csv": "\ufeff" + SEMICOLONS.replace("\n", "\r\n"),
    "old mac [1].CSV": CSV.replace("\n", "\r"),
    "sep.csv": "sep=;\n" + SEMICOLONS,
    "header.csv": CSV.replace("prompt,answer", " Prompt ,ANSWER "),
    "spaced.csv": 'prompt, answer\n"Say ""é"", twice;\nplease", 007\nNA, 1.50\n',
    "spaced and quoted.csv": '"answer", "prompt"\n"007", "Say ""é"", twice;\nplease"\n"1.50", "NA"\n',
    "blank.csv": "\n" + CSV.replace("007\n", "007\n\n,\n") + "\n\n",
    "title.csv": "My tasks,\n\n" + CSV,
    "index.csv": ',prompt,answer,\n0,"Say ""é"", twice;\nplease",007,\n1,NA,1.50,\n',
    "joined.csv": CSV.replace("NA,", "prompt,answer\nNA,"),
    "joined with BOMs.csv": CSV.replace("NA,", '\ufeff"prompt","answer"\nNA,'),
    "~tasks.csv": CSV,
    "plain.tsv": 'prompt\tanswer\n"Say ""é"", twice;\nplease"\t007\nNA\t1.50',
    "zipped.csv.gz": gzip.compress(CSV.encode(), mtime=0),
    "plain.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace('"prompt"', '"Prompt"', 1),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
    "list.json": json.dumps(ROWS, indent=2),
    "lines.json": JSONL,
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "wrapped with more.json": json.dumps({"authors": [{"team": "a"}], "data": ROWS}),
    "plain.parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_tasks(project, name):
    assert [(task.prompt, task.columns) for task in read(name, FORMS[name])] == [
        (r["prompt"], r) for r in ROWS
    ]


def test_s3_is_read_like_a_file(project, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        s3fs.S3FileSystem.clear_instance_cache()
        files = s3fs.S3FileSystem()
        files.mkdir("bucket")
        files.pipe("bucket/tasks.csv.gz", FORMS["zipped.csv.gz"])
        assert [task.columns for task in read("s3://bucket/tasks.csv.gz")] == ROWS
        other = s3fs.S3FileSystem(skip_instance_cache=True)
        files.ls("bucket")
        other.pipe("bucket/new.jsonl", JSONL.encode())
        assert [task.columns for task in read("s3://bucket/new.jsonl")] == ROWS
        with pytest.raises(UserError, match="does not exist"):
            read("s3://bucket/missing.csv")
    finally:
        server.stop()


def test_a_data_set_is_loaded_by_name_subset_and_split(project, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", project / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    folder = project / "someone/tasks"
    (folder / "main").mkdir(parents=True)
    (folder / "main/test.parquet").write_bytes(parquet(ROWS))
    card = (
        "---\nconfigs:\n- config_name: main\n  data_files:\n  - {split: test, path: main/test.parquet}\n---"
    )
    (folder / "README.md").write_text(card)
    assert [
        task.columns for task in read({"hub": "someone/tasks", "subset": "main", "split": "test"})
    ] == ROWS


def test_a_template_matches_columns_without_case_and_leaves_values_alone(project):
    content = "Body,The Question\n{x},b\n"
    (task,) = read("t.csv", content, prompt_template=r"{body} {the question} \boxed{} {{y}}")
    assert task.prompt == r"{x} b \boxed{} {y}"


def test_chat_prompts_from_parquet_lose_the_padding_keys(project):
    prompt = [{"role": "system", "content": "a", "name": "x"}, {"role": "user", "content": "b"}]
    assert read("t.parquet", parquet([{"prompt": prompt}]))[0].prompt == prompt


def test_a_link_is_read_by_its_own_name(project):
    Path("blob").write_text(CSV)
    Path("link.csv").symlink_to("blob")
    assert [task.columns for task in read("link.csv")] == ROWS


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ("prompt,answer\ntotal,latot\n", ["total"]),
        ("prompt,answer\nsum,3\nab,2\n", ["sum", "ab"]),
        ("prompt\nTotal\n", ["Total"]),
        ("prompt,a,b\nsum,1,2\nsum,3,4\n", ["sum", "sum"]),
    ],
)
def test_a_task_may_read_total(project, content, prompts):
    assert [task.prompt for task in read("t.csv", content)] == prompts


def test_a_lone_json_row_that_holds_a_list_is_a_row(project):
    row = {"prompt": "Sort", "tests": [{"input": "2 1"}]}
    assert [task.columns for task in read("t.json", json.dumps(row))] == [row]


def test_a_template_sends_text_that_spells_messages_and_refuses_nan(project):
    text = json.dumps(CHAT)
    assert read("t.jsonl", json.dumps({"q": text}), prompt_template="{q}")[0].prompt == text
    with pytest.raises(UserError, match="line 1: the template needs 'q', which is missing"):
        read("t.jsonl", '{"q": NaN}', prompt_template="Say {q}")


def test_a_needed_value_that_no_tokenizer_takes_is_named(project):
    Path("train.jsonl").write_text('{"prompt": "a", "answer": "\\ud83d"}')
    (env,) = load_config("config.toml").envs
    with pytest.raises(UserError, match="line 1: column 'answer' holds half of a Unicode surrogate pair"):
        load_tasks(env.data, env, "train").require_values("answer", "sft")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_row_may_be_as_large_as_the_limit_and_no_larger(project, monkeypatch, suffix):
    def content(size):
        row = {"prompt": "a", "tests": "b" * (size - 1)}
        forms = {
            "csv": f"prompt,tests\na,{row['tests']}",
            "jsonl": json.dumps(row),
            "parquet": parquet([row]),
        }
        return forms[suffix]

    monkeypatch.setattr("skerry.data.tasks.ROW_CHARACTERS", 200_000)
    assert len(read(f"t.{suffix}", content(200_000))[0].columns["tests"]) == 199_999
    with pytest.raises(UserError, match=r"(line|row) \d: its values hold 200,001 characters"):
        read(f"t.{suffix}", content(200_001))
    assert gc.isenabled()


def test_a_row_may_be_as_deep_and_its_number_as_long_as_the_limits(project):
    (task,) = read("t.jsonl", f'{{"prompt": "a", "n": {"9" * 4300}, "x": {"[" * 99}{"]" * 99}}}')
    assert (task.columns["n"], repr(task.columns["x"])) == (10**4300 - 1, "[" * 99 + "]" * 99)


def test_a_long_csv_keeps_values_with_line_breaks_and_their_lines(project):
    tasks = read("t.csv", "prompt,answer\n" + "".join(f'"Say\n{n}\u2028",{n}\n' for n in range(20_000)))
    assert [(t.prompt, t.place) for t in tasks] == [
        (f"Say\n{n}\u2028", f"line {2 * n + 2}") for n in range(20_000)
    ]


def test_tsv_that_never_quotes_keeps_its_quotes(project):
    assert read("t.tsv", 'prompt\tanswer\n"Hi" he said\t1\n')[0].prompt == '"Hi" he said'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "t.csv",
            "question;answer\na;b\n",
            "no column 'prompt', which prompt_column needs; it has 'question', 'answer'",
        ),
        ("t.csv", "prompt,answer\na,1\nb,c,2\n", "line 3 has 3 cells, but the header has 2"),
        ("t.csv", "prompt,answer\na,1\nb\n", "line 3 has 1 cells"),
        ("t.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "line 3 has a quote that is not closed"),
        ("t.csv", "prompt,Prompt\na,b\n", "'prompt' and 'Prompt' name the same column"),
        ("t.csv", "prompt,answer\n,1\n", "line 2: the prompt is missing or empty"),
        ("t.csv", "prompt\ncafé\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("t.csv", "prompt,answer\n", "has no rows"),
        ("t.csv", "", "has no rows"),
        ("t.tsv", 'prompt\tanswer\n"To be\tx\nor\tm\nis 5"\ty\n', "line 3 may be a row or part of"),
        ("t.tsv", 'prompt\tanswer\n"a ""b"""\tx\n"c" d\ty\n', "line 3 has a quote"),
        ("t.jsonl", '{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}\n', "line 2 is not valid JSON"),
        ("t.jsonl", '{"prompt": "a"}\n{"prompt": "b"\n\n{"prompt": "c"}\n', "line 2 is not valid JSON"),
        ("t.jsonl", '{"prompt": "a"}\n\n{"text": "b"}\n', "line 3: the prompt is missing"),
        ("t.jsonl", '{"prompt": "a"}\n[1]\n', "line 2 is not an object"),
        ("t.jsonl", '{"prompt": [{"role": "user"}]}', "message 1 of the prompt needs"),
        ("t.jsonl", '{"prompt": "\\ud800"}', "surrogate"),
        ("t.json", "[" * 100_000, "line 1: lists and tables are nested more than 100 deep"),
        ("t.jsonl", f'{{"prompt": "a", "x": {"[" * 100}{"]" * 100}}}', "line 1: lists and tables are nested"),
        ("t.jsonl", f'{{"prompt": "a"}}\n{{"x": {"9" * 4301}}}', "line 2: a whole number has more than"),
        ("t.jsonl", '{"prompt": "a", "prompt": "b"}', "line 1: an object has the key 'prompt' twice"),
        ("t.json", json.dumps({"train": ROWS, "test": ROWS}), "rows under 'train' and under 'test'"),
        ("t.json", '{"data": [{"question": "a"}]}', "it has 'question'"),
        ("t.jsonl", '{"text": "a"}\n{"prompt": "b"}', "line 1: the prompt is missing"),
        ("t.csv", "prompt,answer\na,1\nanswer,prompt\n2,b\n", "line 3 repeats the header, with the columns"),
        ("t.csv", "prompt,answer,score\na,b,1.5\nTotal,,1.5\n\n", "line 3 looks like a row of totals"),
        ("t.json", '[{"prompt": "a"},\n]', "line 2 is not valid JSON (a comma is not allowed before ])"),
        ("t.jsonl", '// Tasks\n{"prompt": "a"}', "line 1 is not valid JSON (comments are not allowed)"),
        ("t.jsonl", "{'prompt': 'a'}", "text needs double quotes"),
        ("t.jsonl", '{"prompt": \u201ca\u201d}', "the character there is LEFT DOUBLE QUOTATION MARK"),
        ("t.csv", "Task,Key,\nprompt,answer,note\na,1,b\n", "needs; it has 'Task', 'Key'"),
        ("t.csv", "prompt\nHi\nDear Sir,\n", "line 3 has 2 cells, but the header has 1"),
        ("t.csv", "```csv\nprompt\nHi\n```\n", "starts with a Markdown code fence"),
        ("t.csv", f'prompt\n"{CHAT}"\n', "line 2: the prompt is text that spells"),
        ("t.jsonl", json.dumps({"prompt": json.dumps(CHAT, indent=1)}), "spells a list of chat messages"),
        ("t.csv", b"\xef\xbb\xbfprompt\na\n\xe9\n", "line 3 is not UTF-8"),
        ("t.parquet", parquet(pa.table([["a"], ["b"]], ["prompt"] * 2)), "name the same column"),
        ("t.parquet", parquet(pa.table({"prompt": pa.array([2**30], pa.date32())})), "cannot be read"),
        ("t.jsonl.gz", b"not gzip", "cannot be read"),
        ("t.parquet", b"not parquet", "not a Parquet file"),
        ("t.xlsx", b"", "must end in one of"),
        ("missing.csv", None, "does not exist"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_is_named_with_its_line(project, name, content, message):
    with pytest.raises(UserError) as caught:
        read(name, content)
    assert name in str(caught.value)
    assert message in str(caught.value)
