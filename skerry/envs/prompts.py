"""Checking every prompt against the model before its weights load."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from skerry.data.task_set import TaskSet
from skerry.episodes import Task
from skerry.errors import UserError
from skerry.model.renderer import Renderer

logger = logging.getLogger(__name__)


class Fit(NamedTuple):
    skipped: int
    longest: int  # no sequence with its completion is longer


def drop_unfit_prompts(
    tasks: TaskSet,
    renderer: Renderer,
    context: int | None,
    max_tokens: int,
    extra_text: Callable[[Task], str] = lambda _: "",
) -> Fit:
    """Remove the tasks that, with their extra text, leave no room for `max_tokens` in the context."""
    room = (context or 2**62) - max_tokens
    if room < 1:
        raise UserError(f"max_tokens = {max_tokens} leaves no room for a prompt in a context of {context}")

    def encoded_length(task: Task, extra: str) -> int:
        try:
            return len(renderer.encode(task.prompt, extra))
        except ValueError as error:
            raise UserError(f"{tasks.name} {task.place}: {error}") from error

    first = tasks.tasks[0]
    overhead = encoded_length(Task("-", {}, first.place), extra_text(first)[:1])

    def length(task: Task) -> int:
        """Text has hardly more tokens than bytes, which spares tokenizing most rows of a large file."""
        extra = extra_text(task)
        bound = overhead + 2 * len(f"{task.prompt}{extra}".encode(errors="replace"))
        return bound if isinstance(task.prompt, str) and bound <= room else encoded_length(task, extra)

    lengths = list(map(length, tasks.tasks))
    fitting = [task for task, tokens in zip(tasks.tasks, lengths, strict=True) if tokens <= room]
    skipped = len(lengths) - len(fitting)
    problem = (
        f"{skipped} of {len(lengths)} prompts in {tasks.name} are too long: with {max_tokens} tokens to be "
        f"sampled, the context of {context} leaves {room}"
    )
    if skipped > len(lengths) / 2:
        raise UserError(problem)
    if skipped:
        logger.warning("%s. They are skipped.", problem)
    if spelt := [task.place for task in fitting if renderer.spells_special_token(task.prompt)]:
        logger.warning(
            "%d prompts in %s spell a special token (first: %s). It is sent as text; to use a chat format, "
            "give the prompt as a list of messages.",
            *(len(spelt), tasks.name, spelt[0]),
        )
    tasks.tasks = fitting
    return Fit(skipped, min(max(lengths), room) + max_tokens)
