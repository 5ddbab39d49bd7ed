"""S3 that fails, through a proxy in front of a real server."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import s3fs
from proxy import CUT, LOST_REPLY, TORN_REPLY, Outage, proxy_for

from skerry.errors import UserError
from skerry.storage import s3
from skerry.storage.location import Location
from skerry.storage.locks import Lease


@pytest.fixture
def proxy(bucket, moto_url, monkeypatch):
    """The libraries' own retries are off, so that every fault reaches skerry."""
    with proxy_for(moto_url) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
        monkeypatch.setattr(s3, "_PAUSE_SECONDS", (0.01, 0.01))
        monkeypatch.setattr(s3, "OUTAGE_SECONDS", 20)
        s3fs.S3FileSystem.clear_instance_cache()
        assert not (bucket / "file").exists()
        yield proxy


@pytest.mark.parametrize("how", [500, 502, 503, 429, 409, CUT, LOST_REPLY, TORN_REPLY])
def test_an_outage_of_a_server_that_has_answered_is_waited_out(bucket, proxy, how):
    file = bucket / "run/file"
    for call, result in [
        (lambda: file.write_bytes(b"kept"), None),
        (file.exists, True),
        (file.read_bytes, b"kept"),
        (lambda: [child.name for child in file.parent.children()], ["file"]),
    ]:
        proxy.outage = Outage(how, length=2)
        assert call() == result and proxy.outage.hits


@pytest.mark.parametrize(
    ("status", "code"), [(403, "QuotaExceeded"), (400, "KMS.DisabledException"), (501, "NotImplemented")]
)
def test_a_refusal_is_named_at_once_whatever_its_code(bucket, proxy, status, code):
    proxy.outage = Outage(status, code=code)
    with pytest.raises(UserError, match=f"{bucket}/file cannot be used .*{code}"):
        (bucket / "file").write_bytes(b"")


def test_a_refused_create_is_known_without_awss_own_wording(bucket, proxy):
    proxy.outage = Outage(412, code="PreconditionFailed")
    with pytest.raises(FileExistsError):
        (bucket / "file").create(b"")


def test_a_lease_whose_reply_was_lost_is_held(bucket, proxy):
    proxy.outage = Outage(LOST_REPLY, only=b"(?i)PUT .*if-none-match")
    with Lease(bucket).held():
        assert proxy.outage.hits and Lease(bucket).has_holder()


@pytest.mark.parametrize("outage", [Outage(LOST_REPLY), Outage(404, code="NoSuchUpload")])
def test_an_upload_in_parts_survives_trouble_with_its_completion(
    bucket, proxy, tmp_path, monkeypatch, outage
):
    monkeypatch.setattr(s3, "_PART_BYTES", 5 * 2**20)
    (tmp_path / "big").write_bytes(content := os.urandom(11 * 2**20))
    proxy.outage, outage.only = outage, rb"POST \S+uploadId"
    Location(tmp_path / "big").copy_to(bucket / "big")
    assert outage.hits and (bucket / "big").read_bytes() == content


def test_the_largest_checkpoint_is_copied_in_no_more_parts_than_s3_takes(bucket, monkeypatch):
    size, parts = 564 * 10**9, []

    async def info(*_, **__):
        return {"size": size}

    async def copy(_files, _source, _target, size, block=50 * 2**20):
        parts.append(size / block)

    monkeypatch.setattr(s3fs.S3FileSystem, "_info", info)
    monkeypatch.setattr(s3fs.S3FileSystem, "_copy_managed", copy)
    (bucket / "optimizer").copy_to(bucket / "fork")
    assert 9_999 < parts[0] <= 10_000


def test_a_small_write_does_not_wait_behind_an_uploads_parts(bucket, proxy, monkeypatch):
    count, held, released = proxy.count, threading.Semaphore(0), threading.Event()

    def hold(request):
        if b"/part" in request:
            held.release()
            released.wait(10)
        return count(request)

    monkeypatch.setattr(proxy, "count", hold)
    with ThreadPoolExecutor(20) as threads:
        parts = [threads.submit((bucket / f"part{number}").write_bytes, b"") for number in range(20)]
        assert all(held.acquire(timeout=5) for _ in parts)
        (bucket / "beat").write_bytes(b"")
        assert not any(part.done() for part in parts)
        released.set()


def test_a_users_own_client_settings_hold(bucket, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"read_timeout": 77}})
    assert s3._file_system().connect().meta.config.read_timeout == 77


def test_a_failing_disk_is_not_taken_for_an_outage_of_s3(bucket, proxy, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    (tmp_path / "file").touch()
    monkeypatch.setattr(s3fs.core, "open", fail, raising=False)
    with pytest.raises(OSError, match=r"^\[Errno 5\]"):
        Location(tmp_path / "file").copy_to(bucket / "file")


def test_a_call_that_gets_through_meanwhile_does_not_end_anothers_wait(bucket, proxy, monkeypatch):
    (bucket / "a").write_bytes(b"1")
    monkeypatch.setattr(s3.logger, "warning", lambda *_: (bucket / "b").write_bytes(b"2"))
    proxy.outage = Outage(503, length=1)
    assert [(bucket / name).read_bytes() for name in "ab"] == [b"1", b"2"]
