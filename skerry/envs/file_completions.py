"""The completions that a data file brings for supervised training."""

import json
from dataclasses import replace

from skerry.data.columns import column_key
from skerry.data.task_set import TaskSet
from skerry.data.tasks import check_messages
from skerry.envs.trace import Trace
from skerry.episodes import Completion, Episode, Task, as_messages
from skerry.errors import UserError
from skerry.model.renderer import Renderer


class FileCompletions:
    """With tools a completion is a conversation, and otherwise one turn's text."""

    def __init__(self, column: str, renderer: Renderer, has_tools: bool) -> None:
        self._column, self._key = column, column_key(column)
        self._renderer, self._has_tools = renderer, has_tools

    def take(self, tasks: TaskSet) -> None:
        if self._has_tools:
            _take_conversations(tasks, self._column, self._renderer)
        else:
            _take_texts(tasks, self._column)

    def text(self, task: Task) -> str:
        """Of a conversation, only to tell its length."""
        value = task.columns[self._key]
        return json.dumps(value, ensure_ascii=False, default=str) if self._has_tools else str(value)

    def completion(self, task: Task) -> Completion:
        return Completion(self._renderer.encode_reply(self.text(task), closed=True), [], truncated=False)

    def recited(self, task: Task) -> Episode:
        """The episode in which the model says the assistant's messages. No tool is run."""
        trace = Trace(self._renderer, 0)
        trace.hear(as_messages(task.prompt))
        for message in task.columns[self._key]:
            if message["role"] == "assistant":
                trace.recite(message)
            else:
                trace.hear([message])
        return trace.episode


def _take_texts(tasks: TaskSet, column: str) -> None:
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
                raise UserError(
                    f"{tasks.name} {task.place}: a completion is text or one assistant message, "
                    "unless the env has `tools`"
                )
            value = value[0].get("content")
        tasks.tasks[index] = replace(task, prompt=prompt, columns=task.columns | {key: value})
    tasks.require_values(column, "sft without a sampling.source")


def _take_conversations(tasks: TaskSet, column: str, renderer: Renderer) -> None:
    """Leave each task's completion in `column`, as messages. By default: the prompt from its first answer."""
    key = column_key(column)
    tasks.columns.setdefault(key, column)
    for index, task in enumerate(tasks.tasks):
        prompt, value = task.prompt, task.columns.get(key)
        if value is None and isinstance(prompt, list):
            first = next(
                (n for n, message in enumerate(prompt) if n and message["role"] == "assistant"), len(prompt)
            )
            prompt, value = prompt[:first], prompt[first:]
        value = value if isinstance(value, list) else [{"role": "assistant", "content": value}]
        try:
            messages = check_messages(value, "completion")
            if not messages or messages[0]["role"] != "assistant":
                raise ValueError(
                    f"sft needs a completion in column {column!r} that starts with an assistant's message"
                )
            for message in messages:
                written, calls = renderer.tool_format.write(message), message.get("tool_calls") or ()
                read = renderer.tool_format.read(written, renderer.tools).get("tool_calls", ())
                if calls and len(read) != len(calls):
                    raise ValueError(
                        "in this model's format a message like this one would not be read as its tool calls; "
                        "Llama 3's has one call and no text"
                    )
        except (ValueError, LookupError, AttributeError) as error:
            problem = error if isinstance(error, ValueError) else "a tool call needs a `name` and `arguments`"
            raise UserError(f"{tasks.name} {task.place}: {problem}") from None
        tasks.tasks[index] = replace(task, prompt=prompt, columns=task.columns | {key: messages})
