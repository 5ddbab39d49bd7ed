"""The completions that a data file brings for supervised training."""

from dataclasses import replace

from skerry.data.columns import column_key
from skerry.data.task_set import TaskSet
from skerry.errors import UserError


def take_completions(tasks: TaskSet, column: str) -> None:
    """Leave each task's completion in `column`, as text.

    It is there already, as text or as an assistant's message, or else it is the prompt's last message.
    """
    key = column_key(column)
    for index, task in enumerate(tasks.tasks):
        prompt, value = task.prompt, task.columns.get(key)
        if (
            value is None
            and isinstance(prompt, list)
            and len(prompt) > 1
            and prompt[-1]["role"] == "assistant"
        ):
            prompt, value = prompt[:-1], prompt[-1:]
            tasks.columns.setdefault(key, column)
        if isinstance(value, list):
            if len(value) != 1 or not isinstance(value[0], dict) or value[0].get("role") != "assistant":
                raise UserError(f"{tasks.name} {task.place}: a completion is text or one assistant message")
            value = value[0].get("content")
        tasks.tasks[index] = replace(task, prompt=prompt, columns=task.columns | {key: value})
    tasks.require_values(column, "sft without a sampling.source")
