import errno
import hashlib
import itertools
import os
from pathlib import Path
from unittest.mock import Mock

import pytest

from skerry.errors import UserError
from skerry.storage.checksums import describe_files
from skerry.storage.location import Location
from skerry.store.checkpoints import Checkpoints
from skerry.store.run_store import RunStore


def write(folder):
    with folder.replacing() as local:
        for name in ("weights.safetensors", "optimizer.safetensors"):
            (local / name).write_bytes(folder.name.encode())
        return describe_files(Location(local))


def test_whichever_write_of_a_save_fails_a_whole_checkpoint_is_left(tmp_path, monkeypatch):
    for failing in itertools.count():
        checkpoints, calls = Checkpoints(Location(tmp_path / str(failing))), itertools.count()
        checkpoints.save(1, 1, write)

        def flaky(real, calls=calls, failing=failing):
            def call(*arguments, **keywords):
                if next(calls) >= failing:  # from then on, as if the machine had died
                    raise OSError(errno.ENOSPC, "full")
                return real(*arguments, **keywords)

            return call

        with monkeypatch.context() as patch:
            for owner, name in [
                (Path, "write_bytes"),
                (Path, "replace"),
                (Path, "unlink"),
                (Path, "rename"),
                (os, "fsync"),
            ]:
                patch.setattr(owner, name, flaky(getattr(owner, name)))
            try:
                checkpoints.save(2, 2, write)
                checkpoints.keep_only([2])
                break
            except OSError:
                pass
        step = checkpoints.newest_intact().step
        assert (checkpoints.folder(step) / "weights.safetensors").read_bytes() == b"00000%d" % step
    assert failing > 8
    assert checkpoints.steps() == [2]


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("weights.safetensors", (b"2", b"3"), "000002 is damaged: weights.safetensors does not match"),
        (
            "weights.safetensors",
            (b"2", b""),
            "000002 is damaged: weights.safetensors has 5 bytes instead of 6",
        ),
        ("optimizer.safetensors", None, "000002 is damaged: optimizer.safetensors is missing"),
        ("manifest.json", (b"}", b""), "000002/manifest.json is damaged"),
        ("manifest.json", (b"size", b"\xffize"), "000002/manifest.json is damaged"),
        ("manifest.json", (b'"step": 2', b'"step": 3'), "000002 is damaged: manifest.json is that of step 3"),
        ("manifest.json", None, "000002 has no manifest.json"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(root, caplog, name, change, words):
    checkpoints = Checkpoints(root)
    for step in (1, 2):
        checkpoints.save(step, step, write)
    file = checkpoints.folder(2) / name
    if change:
        file.write_bytes(file.read_bytes().replace(*change))
    else:
        file.remove()
    assert checkpoints.newest_intact().step == 1
    assert words in caplog.text
    (checkpoints.folder(1) / "manifest.json").write_bytes(b"{")
    with pytest.raises(UserError, match="no earlier one"):
        checkpoints.newest_intact()


@pytest.mark.parametrize("change", [(b"}", b""), (b"weights", b"weighty")])
def test_a_damaged_manifest_gives_no_hash_of_the_weights(tmp_path, caplog, change):
    checkpoints = Checkpoints(Location(tmp_path))
    checkpoints.save(1, 1, write)
    assert checkpoints.weights_sha256() == hashlib.sha256(b"000001").hexdigest()
    file = tmp_path / "000001/manifest.json"
    file.write_bytes(file.read_bytes().replace(*change))
    assert checkpoints.weights_sha256() is None and f"{file} is damaged" in caplog.text


def test_a_second_writer_is_refused_while_the_first_lives(root):
    first, second = RunStore(root), RunStore(root)
    with first.writing(), pytest.raises(UserError, match="already running"), second.writing():
        pass
    with second.writing():
        assert first.has_writer()
    assert not first.has_writer()


def test_a_folder_of_the_users_is_never_taken_for_a_run(root):
    (root / "model/weights").write_bytes(b"mine")
    with pytest.raises(UserError, match="is not a run, but holds model"), RunStore(root).writing():
        pass


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="upgrade skerry"):
        RunStore(str(tmp_path)).info()


def test_a_checkpoint_that_cannot_be_read_just_now_is_not_taken_for_damaged(root, monkeypatch):
    checkpoints, errors = Checkpoints(root), [UserError("the token has expired")]
    for step in (1, 2):
        checkpoints.save(step, step, write)
    real = Location.blocks
    monkeypatch.setattr(
        Location, "blocks", lambda file: real(file) if not errors else Mock(side_effect=errors.pop())()
    )
    with pytest.raises(UserError, match="expired"):
        checkpoints.newest_intact()
