"""Checking every prompt against the model before its weights load."""

import logging

from skerry.data.tasks import TaskSet
from skerry.envs.renderer import Renderer
from skerry.episodes import Task
from skerry.errors import UserError

logger = logging.getLogger(__name__)


def drop_unfit_prompts(tasks: TaskSet, renderer: Renderer, context: int | None, max_tokens: int) -> int:
    """Remove the tasks that leave no room for `max_tokens` in the context, and return how many."""
    room = (context or 2**62) - max_tokens
    if room < 1:
        raise UserError(f"max_tokens = {max_tokens} leaves no room for a prompt in a context of {context}")

    def encoded_length(task: Task) -> int:
        try:
            return len(renderer.encode(task.prompt))
        except ValueError as error:
            raise UserError(f"{tasks.name} {task.place}: {error}") from error

    overhead = encoded_length(Task("-", {}, tasks.tasks[0].place))

    def fits(task: Task) -> bool:
        # Text has hardly more tokens than bytes, which spares tokenizing most rows of a large file.
        if isinstance(task.prompt, str) and overhead + 2 * len(task.prompt.encode()) <= room:
            return True
        return encoded_length(task) <= room

    total, fitting = len(tasks.tasks), list(filter(fits, tasks.tasks))
    skipped = total - len(fitting)
    problem = (
        f"{skipped} of {total} prompts in {tasks.name} are too long: with max_tokens = {max_tokens}, "
        f"the model's context of {context} leaves {room} tokens"
    )
    if skipped > total / 2:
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
    return skipped
