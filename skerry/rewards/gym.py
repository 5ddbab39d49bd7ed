"""The reward of reasoning-gym's tasks."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

from skerry.rewards.text import Completions, text_of


def reasoning_gym(
    completions: Completions, entry: Sequence[Any], generator: Sequence[str], **_: Any
) -> list[float]:
    """The task's own score for the last `<answer>` after any reasoning, or else for all the text there."""
    from reasoning_gym.utils import extract_answer

    scores = []
    for completion, item, settings in zip(completions, entry, generator, strict=True):
        text = text_of(completion).rpartition("</think>")[2].partition("<think>")[0]
        answer = extract_answer(text)
        scores.append(
            float(_dataset(settings).score_answer(text.strip() if answer is None else answer, item))
        )
    return scores


@cache
def _dataset(settings: str) -> Any:
    from reasoning_gym import create_dataset

    return create_dataset(**json.loads(settings))
