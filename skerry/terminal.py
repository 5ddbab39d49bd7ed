"""Showing text that users and models wrote without letting it steer the terminal."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

# C0 and C1 controls, all bidi controls, Unicode's own line breaks, and lone surrogates.
_CONTROL = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """`text` with control characters, other than tabs and line feeds, spelt out."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """For a name or a message in a line of ours, where a line feed could forge the next."""
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def command_line(*words: object) -> str:
    """A command that a shell, when it is pasted, splits into exactly these words."""

    def quote(word: str) -> str:
        if one_line(word) == word:
            return shlex.quote(word)
        return "$'" + repr(b'"' + os.fsencode(word))[3:]  # a repr with a " in it is in single quotes

    return " ".join(quote(str(word)) for word in words)


def without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return url.replace(parts.netloc, parts.netloc.rpartition("@")[2], 1).partition("?")[0]


def show(text: str = "") -> None:
    print(printable(text), flush=True)


def show_problem(kind: str, text: str) -> None:
    """On standard error. Further lines are indented, so that none passes for a message of its own."""
    # sys.stderr is looked up each time, as the progress bar swaps it to print above itself.
    print(printable(f"{kind}: {text}").replace("\n", "\n  "), file=sys.stderr, flush=True)


class _WarningPrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        show_problem("warning", record.getMessage())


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
