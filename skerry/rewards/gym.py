"""The reward of reasoning-gym's tasks."""

import ast
import inspect
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from skerry.episodes import split_reasoning
from skerry.rewards.text import Completions, text_of

_FUNCTIONS = {
    *("sqrt", "exp", "log", "ln", "pi", "abs", "Abs", "Integral"),
    *(
        f"{a}{name}{h}"
        for a in ("", "a")
        for name in ("sin", "cos", "tan", "sec", "csc", "cot")
        for h in ("", "h")
    ),
}


def reasoning_gym(
    completions: Completions, entry: Sequence[Any], generator: Sequence[str], **_: Any
) -> list[float]:
    """The task's own score for the last `<answer>` after any reasoning, or else for all the text there."""
    from reasoning_gym.utils import extract_answer

    scores = []
    for completion, item, settings in zip(completions, entry, generator, strict=True):
        text = split_reasoning(text_of(completion))[1]
        answer = text.strip() if (tagged := extract_answer(text)) is None else tagged
        score_answer, evaluators = _scorer(settings)
        scores.append(
            0.0 if evaluators and not _is_inert(answer, evaluators) else float(score_answer(answer, item))
        )
    return scores


@cache
def _scorer(settings: str) -> tuple[Any, set[str]]:
    """And the calls by which it evaluates the answer as Python, as some do."""
    from reasoning_gym import create_dataset

    score_answer = create_dataset(**json.loads(settings)).score_answer
    return score_answer, set(
        re.findall(r"\b(eval|parse_expr|sympify)\(answer", inspect.getsource(score_answer))
    )


def _is_inert(answer: str, evaluators: set[str]) -> bool:
    """Whether it is a literal, a formula, or words that can neither call nor assign anything."""
    if evaluators == {"eval"}:  # sympy goes on to evaluate the text inside a string
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            ast.literal_eval(answer)
            return True
    if not re.fullmatch(r"[\w\s+\-*/^().,|=]*", answer, re.ASCII):
        return False
    names = set(re.findall(r"[A-Za-z_]{2,}", answer))
    return names <= _FUNCTIONS or not re.search(r"[(.]", answer)
