"""Calling S3: outages are waited out, and what the user must mend is named."""

import errno
import logging
import threading
import time
from typing import Any

import fsspec

from skerry.errors import UserError, describe

logger = logging.getLogger(__name__)

OUTAGE_SECONDS = 600.0
_PAUSE_SECONDS = (1.0, 8.0)  # the first and the longest
_PART_BYTES, _MOST_PARTS = 2**24, 10_000
# botocore's 10 are all taken by one upload, and a lease's renewal would wait behind its parts.
_CONNECTIONS = 128
_PASSING_STATUSES = {408, 409, 429, *range(500, 600)} - {501}
# An upload is also unknown if the request that completed it is sent again after a lost reply.
_PASSING_CODES = {"BadDigest", "IncompleteBody", "NoSuchUpload", "RequestTimeout"}

_patient_until: dict[Any, float | None] = {}  # for each file system that has answered; None while it is up


def call(name: str, method: str, *arguments: Any, **keywords: Any) -> Any:
    """A server that has never answered is not waited for, as its address may be wrong.

    Nor is a deletion, since by then the folder may have another writer.
    """
    files, (pause, longest) = _file_system(), _PAUSE_SECONDS
    while True:
        try:
            result = getattr(files, method)(*arguments, **keywords)
        except Exception as error:
            if not _is_outage(error):
                _patient_until[files] = None
                raise _named(name, error) from None
            # Read once, as another thread's call may succeed at any moment and clear it.
            if (deadline := _patient_until.get(files, 0)) is None:
                deadline = _patient_until[files] = time.monotonic() + OUTAGE_SECONDS
                logger.warning("Waiting for S3 (%s).", describe(error))
            is_exiting = not threading.main_thread().is_alive()  # Python waits for a pool's threads
            if method == "rm_file" or is_exiting or time.monotonic() > deadline:
                raise ConnectionError(f"{name} cannot be reached ({describe(error)})") from error
            time.sleep(pause)
            pause = min(2 * pause, longest)
        else:
            _patient_until[files] = None
            return result


def part_bytes(size: int, is_copy: bool = False) -> int:
    """In which parts to send a file. With s3fs's 50 MB, a 70B model's would have more than S3 takes.

    An upload's parts are held in memory ten at a time, and small ones reuse it. A copy's go one by one.
    """
    return max(_PART_BYTES * (3 if is_copy else 1), -(-size // _MOST_PARTS))


def _file_system() -> Any:
    own = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})  # the user's, which ours would replace
    settings = {"max_pool_connections": _CONNECTIONS} | own
    return fsspec.filesystem("s3", use_listings_cache=False, config_kwargs=settings)


def _reply(error: Exception) -> tuple[int | None, str | None]:
    """The server's status and code, if it replied.

    s3fs's errno does not tell them: it is EIO for any code that AWS lacks, as for a failing disk.
    """
    reply = getattr(error.__cause__, "response", None) or {}
    return reply.get("ResponseMetadata", {}).get("HTTPStatusCode"), reply.get("Error", {}).get("Code")


def _is_outage(error: Exception) -> bool:
    from aiohttp import ClientError
    from botocore import exceptions, parsers

    broken = (
        ConnectionError,
        TimeoutError,
        ClientError,
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        parsers.ResponseParserError,
    )
    status, code = _reply(error)
    return isinstance(error, broken) or status in _PASSING_STATUSES or code in _PASSING_CODES


def _named(name: str, error: Exception) -> Exception:
    status, _ = _reply(error)
    if status == 412:  # s3fs knows a refused conditional write only in AWS's own wording
        return FileExistsError(errno.EEXIST, "it exists", name)
    if isinstance(error, FileNotFoundError) or (isinstance(error, OSError) and status is None):
        return error  # the second is this machine's disk
    is_about_credentials = isinstance(error, PermissionError) or "Credential" in type(error).__name__
    hint = " with these AWS credentials" * is_about_credentials
    return UserError(f"{name} cannot be used{hint} ({describe(error)})")
