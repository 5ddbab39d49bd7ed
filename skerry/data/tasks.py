"""Rows, checked and turned into tasks."""

import re
from typing import Any

from skerry.config.env import EnvConfig
from skerry.config.sources import DataSource
from skerry.data.columns import column_key, require_distinct
from skerry.data.files import read_rows, source_name
from skerry.data.task_set import TaskSet
from skerry.episodes import Messages, Task
from skerry.errors import UserError

_FIELD = re.compile(r"\{\{|\}\}|\{(\w[^{}]*)\}")
_SURROGATE = re.compile("[\ud800-\udfff]")


def load_tasks(source: DataSource, env: EnvConfig, default_split: str) -> TaskSet:
    template = env.prompt_template
    needed = [env.prompt_column] if template is None else template_fields(template)
    if not needed:
        raise UserError(f"the prompt_template of env {env.name!r} names no {{column}}")
    found = TaskSet(source_name(source), [], {})
    rows = []
    seen: set[str] = set()
    for place, row in read_rows(source, needed, default_split):
        if not isinstance(row, dict):
            raise UserError(f"{found.name} {place} is not an object with columns")
        keyed = {column_key(column): value for column, value in row.items()}
        if len(keyed) < len(row) or not row.keys() <= seen:
            require_distinct(row, f"{found.name} {place}")
            seen.update(row)
            found.columns |= {column_key(c): c for c in row if column_key(c) not in found.columns}
        rows.append((place, keyed))
    if not rows:
        raise UserError(f"{found.name} has no rows")
    for column in needed:
        found.require_column(column, "prompt_column" if template is None else "prompt_template")
    for place, row in rows:
        try:
            prompt = row.get(column_key(needed[0])) if template is None else fill_template(template, row)
            found.tasks.append(Task(_check_prompt(prompt), row, place))
        except ValueError as error:
            raise UserError(f"{found.name} {place}: {error}") from None
    return found


def template_fields(template: str) -> list[str]:
    return list(filter(None, _FIELD.findall(template)))


def fill_template(template: str, row: dict[str, Any]) -> str:
    def replace(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]
        if (value := row.get(column_key(match[1]))) is None:
            raise ValueError(f"the template needs {match[1]!r}, which is missing")
        return str(value)

    return _FIELD.sub(replace, template)


def _check_prompt(prompt: Any) -> str | Messages:
    if prompt is None or prompt == [] or (isinstance(prompt, str) and not prompt.strip()):
        raise ValueError("the prompt is missing or empty")
    if isinstance(prompt, str):
        return _check_text(prompt)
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
    if not text.isascii() and _SURROGATE.search(text):
        raise ValueError("the prompt holds half of a Unicode surrogate pair")
    return text
