"""Showing text that users and models wrote without letting it steer the terminal."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with control characters, other than tabs and line feeds, spelt out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1).partition("?")[0]


def show(text: str = "") -> None:
    print(printable(text), flush=True)


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up each time, as the progress bar swaps it to print above itself.
        print(printable(f"warning: {record.getMessage()}"), file=sys.stderr, flush=True)


@contextmanager
def printed_warnings() -> Iterator[None]:
    logger, handler = logging.getLogger("skerry"), _WarningPrinter(logging.WARNING)
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True
