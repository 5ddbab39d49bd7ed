"""Finding the code and the other things that a config names."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

# The keys whose text, or list of texts, is `file.py:name`, `module:name` or a built-in's name.
CODE_KEYS = {"rewards", "filters", "function", "import_path", "tools", "environment", "taskset"}


def sections(value: Any) -> Iterator[BaseModel]:
    if isinstance(value, BaseModel):
        yield value
        value = [field for _, field in value]
    for item in value if isinstance(value, list) else ():
        yield from sections(item)


def code_references(config: BaseModel | list[Any]) -> list[str]:
    """The user's own code, without the built-ins."""
    values = [value for section in sections(config) for key, value in section if key in CODE_KEYS]
    items = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return list(dict.fromkeys(item for item in items if isinstance(item, str) and ":" in item))
