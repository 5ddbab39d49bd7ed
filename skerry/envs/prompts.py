"""Checking every prompt against the model before its weights load."""

import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

from skerry.data.task_set import TaskSet
from skerry.episodes import Task
from skerry.errors import UserError
from skerry.model.renderer import Renderer

logger = logging.getLogger(__name__)

_FEW_ROWS = 10_000  # up to here, each list of messages goes through the template and the tokenizer
_CHARACTERS_A_TOKEN = 32  # several times what any language takes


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

    overheads: dict[tuple[str, ...] | None, int] = {}

    def overhead(task: Task, extra: str) -> int:
        """The tokens that the template puts around a text, or around messages with these roles."""
        roles = None if isinstance(task.prompt, str) else tuple(message["role"] for message in task.prompt)
        if roles not in overheads:
            bare = "-" if roles is None else [{"role": role, "content": "-"} for role in roles]
            overheads[roles] = encoded_length(Task(bare, {}, task.place), extra[:1])
        return overheads[roles]

    def length(task: Task) -> int:
        prompt, extra = task.prompt, extra_text(task)
        text = (prompt if isinstance(prompt, str) else "".join(m["content"] for m in prompt)) + extra
        if isinstance(prompt, str) or (len(tasks.tasks) > _FEW_ROWS and all(len(m) == 2 for m in prompt)):
            # Text has hardly more tokens than bytes, which spares tokenizing most rows of a large file.
            bound = overhead(task, extra) + 2 * len(text.encode(errors="replace"))
            if bound <= room:
                return bound
        # A huge row takes minutes to tokenize, and its start already shows that it cannot fit.
        start = text[: _CHARACTERS_A_TOKEN * room]
        if len(start) < len(text) and (least := len(renderer.encode_reply(start, closed=False))) > 2 * room:
            return least
        return encoded_length(task, extra)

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
    if spelt := list(_spelling_special_tokens(fitting, renderer)):
        logger.warning(
            "%d prompts in %s spell a special token (first: %s). It is sent as text; to use a chat format, "
            "give the prompt as a list of messages.",
            *(len(spelt), tasks.name, spelt[0]),
        )
    tasks.tasks = fitting
    return Fit(skipped, max(tokens for tokens in lengths if tokens <= room) + max_tokens)


def _spelling_special_tokens(tasks: list[Task], renderer: Renderer) -> Iterator[str]:
    """Their places. Few do, so one search covers many prompts."""
    for start in range(0, len(tasks), 1000):
        some = tasks[start : start + 1000]
        if renderer.spells_special_token("\n".join([str(task.prompt) for task in some])):
            yield from (task.place for task in some if renderer.spells_special_token(task.prompt))
