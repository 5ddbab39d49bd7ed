"""From a user's bytes to text, and from JSON and TOML to values. For configs and data alike."""

import json
import re
import tomllib
import unicodedata
from collections import Counter
from io import BytesIO, TextIOWrapper
from typing import Any

from skerry.config.limits import DEPTH, TOO_DEEP, TOO_MANY_DIGITS
from skerry.errors import UserError

# tomllib takes quadratic time over the parts of a key.
_DEEP_KEY = re.compile(rf"^[ \t\[]*+(?:[\w-]++\.){{{DEPTH}}}\w", re.MULTILINE)

BROKEN_TEXT = "holds half of a Unicode surrogate pair"
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_broken_text(text: str) -> bool:
    """It cannot be stored or tokenized. JSON can spell it, and stray bytes in an argument become it."""
    return not text.isascii() and bool(_SURROGATE.search(text))


def decode(content: bytes, name: str) -> str:
    try:
        text = TextIOWrapper(BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name} line {line} is not UTF-8 text; save the file as UTF-8") from None
    if re.match(r"\s*```", text):
        raise UserError(f"{name} starts with a Markdown code fence; remove the ``` lines at both ends")
    return text


def parse_toml(text: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text):
        raise ValueError(TOO_DEEP)
    return tomllib.loads(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Left to itself, the parser keeps the last of them."""
    table = dict(pairs)
    if len(table) < len(pairs):
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {repeated!r} twice")
    return table


JSON = json.JSONDecoder(object_pairs_hook=_without_repeats)


def parser_problem(error: RecursionError | ValueError, text: str = "") -> str:
    """A parser's error, with the cause where it gives only a place in `text` or names a limit of Python's."""
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if "integer string conversion" in str(error):
        return TOO_MANY_DIGITS
    if isinstance(error, json.JSONDecodeError):
        return json_problem(error) + f" (at line {error.lineno}, column {error.colno})"
    if place := re.search(r"\(at line (\d+), column (\d+)\)$", str(error)):
        line = "".join(text.split("\n")[int(place[1]) - 1 : int(place[1])])
        return str(error)[-500:] + _look_alike(line[int(place[2]) - 1 :])
    return str(error)[:500]


def json_problem(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 2]
    if rest.startswith(("//", "/*", "#")):
        return "comments are not allowed"
    if rest.startswith("'"):
        return "text needs double quotes"
    if before.endswith(",") and rest.startswith(("]", "}")):
        return f"a comma is not allowed before {rest[0]}"
    return error.msg + _look_alike(rest)


def _look_alike(rest: str) -> str:
    """Names a curly quote or a no-break space, which the eye takes for the plain one."""
    return (
        "" if rest[:1].isascii() else f"; the character there is {unicodedata.name(rest[0], ascii(rest[0]))}"
    )
