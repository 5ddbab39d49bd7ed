import errno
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


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(root, caplog):
    checkpoints = Checkpoints(root)
    for step in (1, 2):
        checkpoints.save(step, step, write)
    (checkpoints.folder(2) / "weights.safetensors").write_bytes(b"00000X")
    assert checkpoints.newest_intact().step == 1
    assert "000002 is damaged: weights.safetensors" in caplog.text
    (checkpoints.folder(1) / "manifest.json").write_bytes(b"{")
    with pytest.raises(UserError, match="no earlier one"):
        checkpoints.newest_intact()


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
    real = Location.size
    monkeypatch.setattr(
        Location, "size", lambda file: real(file) if not errors else Mock(side_effect=errors.pop())()
    )
    with pytest.raises(UserError, match="expired"):
        checkpoints.newest_intact()
