"""The reward for a correct mathematical answer."""

import re
import threading
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from skerry.episodes import split_reasoning
from skerry.rewards.text import Completions, text_of

_MARKED = re.compile(r"(?<!#)####(?!#)\s*(\S.*)")
_WORD = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{2,}")
# Models also write Markdown headings, such as "#### Step 2" and "#### 1. Find the total".
_HEADING = re.compile(r"\d+[.)]\s+[a-zA-Z]|.*:\s*$|(?!.*answer)\W*[a-zA-Z]{2,}", re.IGNORECASE)
_NUMBER_THEN_PROSE = re.compile(r"(-?\$?[\d,]*\.?\d+%?)\.?\s+(?:\(|[a-zA-Z]{2,})")


def math_answer(
    completions: Completions,
    answer: Sequence[Any],
    truncated: Sequence[bool] | None = None,
    rendered_prompts: Sequence[str] | None = None,
    **_: Any,
) -> list[float | None]:
    r"""1 where the final answer equals `answer`, a bare value or a worked solution.

    The final answer is in the last `\boxed{}`, after `####` or at the end of the text. Reasoning in `<think>`
    never counts, nor does the end of a text that was cut off. None where `answer` holds no answer.
    """
    from math_verify import verify  # imports sympy, which the other rewards should not wait for

    scores: list[float | None] = []
    for index, (completion, expected) in enumerate(zip(completions, answer, strict=True)):
        text = text_of(completion)
        if rendered_prompts and rendered_prompts[index].rstrip().endswith("<think>"):
            text = "<think>" + text
        text = split_reasoning(text)[1]
        found = _final_answer(text, cut_off=bool(truncated and truncated[index]))
        gold = _final_answer(f"{Decimal(str(expected)):f}" if isinstance(expected, float) else str(expected))
        scores.append(float(verify(gold, found, timeout_seconds=_time_limit())) if gold else None)
    return scores


def _final_answer(text: str, cut_off: bool = False) -> list[Any]:
    if boxes := list(_boxes(text)):
        return _parse(rf"$\boxed{{{boxes[-1]}}}$")
    text = re.sub(r"\*\*(?=\S)([^*\n]+)\*\*", r"\1", text)
    text = re.sub(r"(?<![\w)])-\\?\$(?=\d)", "-", text)
    for line in reversed([line for line in _MARKED.findall(text) if not _HEADING.match(line)]):
        leading = _NUMBER_THEN_PROSE.match(line)
        if found := _parse_value(leading[1] if leading else line):
            return found
    return [] if cut_off else _parse_value(text)


def _boxes(text: str) -> Iterator[str]:
    r"""The contents of each `\boxed{}` that is closed and not empty."""
    opened: list[int | None] = []
    for brace in re.finditer(r"\\boxed\s*\{|\\.|[{}]", text):
        if brace[0].endswith("{") and brace[0] != r"\{":
            opened.append(brace.end() if brace[0] != "{" else None)
        elif brace[0] == "}" and opened and (start := opened.pop()) and text[start : brace.start()].strip():
            yield text[start : brace.start()]


def _parse_value(text: str) -> list[Any]:
    r"""math-verify finds maths in prose, but needs a bare value such as `2\pi` marked as maths."""
    text = text.strip()
    bare = text and not _WORD.search(text) and not {"$", "\n"} & set(text) and "\\(" not in text
    return _parse(f"${text.rstrip('.')}$" if bare else text)


def _parse(text: str) -> list[Any]:
    from math_verify import parse

    return parse(text, parsing_timeout=_time_limit())


def _time_limit() -> Any:
    """math-verify limits time with an alarm signal, which only the main thread may set."""
    return 5 if threading.current_thread() is threading.main_thread() else None
