"""Rewards that compare text."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

from skerry.episodes import Messages

Completions = Sequence[str | Messages]


def text_of(completion: str | Messages) -> str:
    """What the model said last. A conversation may end with a tool's reply, which must not pass for that."""
    if isinstance(completion, str):
        return completion
    said = (
        message["content"]
        for message in reversed(completion)
        if message.get("role", "assistant") == "assistant"
    )
    return next(said, "")


def exact_match(completions: Completions, answer: Sequence[Any], **_: Any) -> list[float]:
    """1 where the completion is the answer, leading and trailing white space aside."""
    return [
        float(text_of(completion).strip() == str(expected).strip())
        for completion, expected in zip(completions, answer, strict=True)
    ]


def similarity(completions: Completions, answer: Sequence[Any], **_: Any) -> list[float]:
    """difflib's ratio between completion and answer, from 0 to 1."""
    return [
        SequenceMatcher(None, text_of(completion).strip(), str(expected).strip(), autojunk=False).ratio()
        for completion, expected in zip(completions, answer, strict=True)
    ]


def format_regex(completions: Completions, pattern: str, **_: Any) -> list[float]:
    """1 where `pattern` matches the whole stripped completion. `.` also matches a line break."""
    return [float(bool(re.fullmatch(pattern, text_of(c).strip(), re.DOTALL))) for c in completions]
