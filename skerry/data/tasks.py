"""Rows, checked and turned into tasks."""

import re
from collections.abc import Iterator
from typing import Any

from skerry.config.env import EnvConfig
from skerry.config.limits import ROW_CHARACTERS, require_within
from skerry.config.parsing import BROKEN_TEXT, is_broken_text
from skerry.config.sources import DataSource
from skerry.data.columns import column_key, require_distinct
from skerry.data.files import Rows, read_rows, source_name
from skerry.data.task_set import TaskSet
from skerry.episodes import Messages, Task
from skerry.errors import UserError
from skerry.libraries import collector_paused

_FIELD = re.compile(r"\{\{|\}\}|\{(\w[^{}]*)\}")
# As JSON or as Python's repr, which is what becomes of messages in a CSV file.
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*""", re.DOTALL)


def load_tasks(source: DataSource, env: EnvConfig, default_split: str) -> TaskSet:
    template = env.prompt_template
    needed = [env.prompt_column] if template is None else template_fields(template)
    if not needed:
        raise UserError(f"the prompt_template of env {env.name!r} names no {{column}}")
    found = TaskSet(source_name(source), [], {})
    key, problem = column_key(needed[0]), None
    with collector_paused():  # rows make no cycles, yet it would walk them again and again as they pile up
        for place, row in _keyed(read_rows(source, needed, default_split), found):
            try:
                require_within(row, ROW_CHARACTERS)
                prompt = fill_template(template, row) if template else _column_prompt(row.get(key))
                found.tasks.append(Task(_check_prompt(prompt), row, place))
            except ValueError as error:  # held back, since a column that no row has is the likelier cause
                problem = problem or f"{found.name} {place}: {error}"
                if all(column_key(column) in found.columns for column in needed):
                    break
    if not (found.tasks or problem):
        raise UserError(f"{found.name} has no rows")
    for column in needed:
        found.require_column(column, "prompt_column" if template is None else "prompt_template")
    if problem:
        raise UserError(problem)
    return found


def _keyed(rows: Rows, found: TaskSet) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows with each column under its key. The columns are noted in `found`."""
    layouts: dict[tuple[str, ...], list[tuple[str, str]]] = {}  # column names, to each one's key and name
    for place, row in rows:
        if not isinstance(row, dict):
            raise UserError(f"{found.name} {place} is not an object with columns")
        if (layout := layouts.get(names := tuple(row))) is None:
            require_distinct(names, f"{found.name} {place}")
            layout = layouts[names] = [(column_key(name), name) for name in names]
            for key, name in layout:
                found.columns.setdefault(key, name)
        yield place, {key: row[name] for key, name in layout}


def template_fields(template: str) -> list[str]:
    return list(filter(None, _FIELD.findall(template)))


def fill_template(template: str, row: dict[str, Any]) -> str:
    def replace(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]
        if (value := row.get(column_key(match[1]))) is None or value != value:  # pandas writes NaN
            raise ValueError(f"the template needs {match[1]!r}, which is missing")
        return str(value)

    return _FIELD.sub(replace, template)


def _column_prompt(value: Any) -> Any:
    if isinstance(value, str) and _MESSAGES_AS_TEXT.fullmatch(value):
        raise ValueError(
            "the prompt is text that spells a list of chat messages. Keep messages as lists, in JSONL or "
            "Parquet; or, to send this very text, name the column in a prompt_template"
        )
    return value


def _check_prompt(prompt: Any) -> str | Messages:
    if isinstance(prompt, str) and prompt.strip():
        return _check_text(prompt)
    if prompt is None or prompt == [] or isinstance(prompt, str):
        raise ValueError("the prompt is missing or empty")
    if not isinstance(prompt, list):
        raise ValueError(f"the prompt must be text or a list of chat messages, not {repr(prompt)[:60]}")
    return check_messages(prompt, "prompt")


def check_messages(messages: list[Any], what: str) -> Messages:
    """Raises ValueError. A message with tool calls may lack its text."""
    messages = [
        m | {"content": m.get("content") or ""} if isinstance(m, dict) and m.get("tool_calls") else m
        for m in messages
    ]
    for number, message in enumerate(messages, 1):
        if not (
            isinstance(message, dict) and all(isinstance(message.get(k), str) for k in ("role", "content"))
        ):
            raise ValueError(f"message {number} of the {what} needs a `role` and a `content`, both text")
        _check_text(message["content"])
    # Parquet gives every message the keys that any of them has.
    return [{key: value for key, value in message.items() if value is not None} for message in messages]


def _check_text(text: str) -> str:
    if is_broken_text(text):
        raise ValueError(f"the prompt {BROKEN_TEXT}")
    return text
