"""Calling S3: outages are waited out, and what the user must mend is named."""

import errno
import logging
import time
from typing import Any

import fsspec

from skerry.errors import UserError, describe

logger = logging.getLogger(__name__)

OUTAGE_SECONDS = 600.0
# How s3fs spells a 5xx.
_SERVER_FAULTS = (errno.EIO, errno.EBUSY, getattr(errno, "EREMOTEIO", errno.EIO), errno.ETIMEDOUT)

_patient_until: dict[Any, float | None] = {}  # for each file system that has answered; None while it is up


def call(name: str, method: str, *arguments: Any, **keywords: Any) -> Any:
    """A server that has never answered is not waited for, as its address may be wrong.

    Nor is a deletion, since by then the folder may have another writer.
    """
    files, pause = fsspec.filesystem("s3", use_listings_cache=False), 0.5
    while True:
        try:
            result = getattr(files, method)(*arguments, **keywords)
        except Exception as error:
            if not _is_outage(error):
                if isinstance(error, OSError) and not isinstance(error, PermissionError):
                    raise
                hint = " with these AWS credentials" * _is_about_credentials(error)
                raise UserError(f"{name} cannot be used{hint} ({describe(error)})") from None
            if _patient_until.get(files, 0) is None:
                _patient_until[files] = time.monotonic() + OUTAGE_SECONDS
                logger.warning("Waiting for S3 (%s).", describe(error))
            if method == "rm_file" or time.monotonic() > (_patient_until.get(files) or 0):
                raise ConnectionError(f"{name} cannot be reached ({describe(error)})") from error
            time.sleep(pause := min(2 * pause, 8))
        else:
            _patient_until[files] = None
            return result


def _is_outage(error: Exception) -> bool:
    from aiohttp import ClientError
    from botocore import exceptions

    broken = (
        ConnectionError,
        TimeoutError,
        ClientError,
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
    )
    return isinstance(error, (*broken, exceptions.IncompleteReadError)) or (
        isinstance(error, OSError) and error.errno in _SERVER_FAULTS
    )


def _is_about_credentials(error: Exception) -> bool:
    return isinstance(error, PermissionError) or "Credential" in type(error).__name__
