import errno
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import boto3
import pytest
import torch
from s3fs import S3FileSystem
from safetensors.torch import save_file
from tiny import make_tokenizer

from skerry.errors import UserError
from skerry.storage.location import Location
from skerry.storage.mirror import Mirror


def test_files_are_written_listed_copied_and_removed(root, tmp_path):
    for name in ("a/1.json", "a/b*/2.json", "ab"):
        (root / name).write_bytes(name.encode())
    assert [child.name for child in root.children()] == ["a", "ab"]
    assert list((root / "a").files()) == ["1.json", "b*/2.json"]
    assert (root / "a/1.json").read_bytes(2, 5) == b"1.j"
    (root / "a").copy_files_to(root / "copy")
    (root / "a").remove()
    assert list(root.files()) == ["ab", "copy/1.json", "copy/b*/2.json"]
    with (root / "copy").fetched() as local:
        assert (local / "b*/2.json").read_text() == "a/b*/2.json"
    assert (root / "none").children() == [] and not (root / "a").exists()
    with pytest.raises(FileNotFoundError):
        (root / "none").read_bytes()


def test_a_folder_is_replaced_only_by_a_block_that_ends_well(root):
    (root / "model/old").write_bytes(b"old")
    with pytest.raises(ZeroDivisionError), (root / "model").replacing() as local:
        (local / "new").write_text(str(1 / 0))
    assert list(root.files()) == ["model/old"]
    with (root / "model").replacing() as local:
        (local / "new").write_text("new")
    assert list(root.files()) == ["model/new"]


def test_a_second_clients_write_is_seen(bucket):
    (bucket / "run/1.json").write_bytes(b"first")
    assert not (bucket / "run/2.json").exists() and len((bucket / "run").children()) == 1
    for key, body in [("run/1.json", b"longer than the first"), ("run/2.json", b"second")]:
        boto3.Session().client("s3").put_object(Bucket=bucket.name, Key=key, Body=body)
    assert [b"".join(file.blocks()) for file in (bucket / "run").children()] == [
        b"longer than the first",
        b"second",
    ]


def test_of_many_creators_one_wins(bucket):
    def create(number):
        try:
            (bucket / "lock").create(b"%d" % number)
            return number
        except FileExistsError:
            return None

    with ThreadPoolExecutor(8) as threads:
        (winner,) = set(threads.map(create, range(1, 9))) - {None}
    assert (bucket / "lock").read_bytes() == b"%d" % winner


def test_a_mirror_follows_its_source_without_changing_a_copy_in_use(bucket):
    (bucket / "model/config.json").write_bytes(b"1")
    (bucket / "model/weights").write_bytes(b"w")
    first = Mirror(bucket / "model").fetch(lambda name: name.endswith(".json"))
    assert [file.name for file in first.iterdir()] == ["config.json"]
    (bucket / "model/config.json").write_bytes(b"2")
    assert [(folder / "config.json").read_text() for folder in (first, Mirror(bucket / "model").fetch())] == [
        "1",
        "2",
    ]


def test_a_server_that_is_down_is_an_outage_and_missing_keys_are_the_users(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("skerry.storage.s3.OUTAGE_SECONDS", 0)
    monkeypatch.setattr(S3FileSystem, "retries", 1)
    S3FileSystem.clear_instance_cache()
    with pytest.raises(ConnectionError, match=f"{bucket}/run cannot be reached"):
        (bucket / "run").read_bytes()
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    S3FileSystem.clear_instance_cache()
    with pytest.raises(UserError, match="credentials"):
        (bucket / "run").read_bytes()


@pytest.mark.parametrize("where", ["gs://bucket/runs", "s3://", "https://example.com/runs"])
def test_other_schemes_are_refused(where):
    with pytest.raises(UserError, match="neither a folder nor s3://"):
        Location(where)


def test_a_tilde_is_expanded_only_where_it_names_a_user():
    assert (Path(Location("~/runs")), Path(Location("~runs"))) == (Path.home() / "runs", Path.cwd() / "~runs")


def test_nothing_is_removed_from_a_users_folder(root):
    with pytest.raises((UserError, OSError), match="empty"), (root / "out").replacing(is_ours=False) as local:
        (local / "new").write_text("new")
        (root / "out/notes").write_bytes(b"written meanwhile")
    assert list(root.files()) == ["out/notes"]
    assert "tmp" in [child.name for child in Location("/").children()]


@pytest.mark.parametrize(
    ("call", "method"), [("stat", "exists"), ("scandir", "files"), ("scandir", "children")]
)
def test_a_disk_that_fails_is_not_taken_for_an_empty_one(tmp_path, monkeypatch, call, method):
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Stale"):
        patch.setattr(os, call, Mock(side_effect=OSError(errno.ESTALE, "Stale file handle")))
        getattr(Location(tmp_path), method)()


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: (folder / "text").write_bytes(bytes(2000)),
        lambda folder: save_file({"weight": torch.zeros(500)}, folder / "weights"),
        lambda folder: make_tokenizer().backend_tokenizer.save(str(folder / "tokenizer.json")),
    ],
    ids=["python", "safetensors", "tokenizers"],
)
def test_a_write_that_finds_no_room_is_an_os_error_that_names_the_place(tmp_path, write):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with (
        pytest.raises(OSError, match=f"too large: '{tmp_path}/model'"),
        Location(tmp_path / "model").replacing() as local,
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            write(local)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
