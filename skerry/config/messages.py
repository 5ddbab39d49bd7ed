"""pydantic's validation errors, reworded for someone who is looking at a config file."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from skerry.config.schema import Config


def explain(error: ValidationError, values: dict[str, Any]) -> str:
    problems = error.errors()
    # A misspelt key also makes the right one go missing; the misspelling is the cause.
    unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
    lines: dict[str, str] = {}
    for problem in unknown or problems:
        path = _written_path(problem["loc"], values, keep_last=problem["type"] == "missing")
        key = ".".join(map(str, path))
        if unknown:
            text = unknown_key(key, list(_known_keys(Config)), path)
        elif problem["type"] == "missing":
            text = f"{key}{'.max_tokens' if key == 'sampling' else ''} is required"
        elif problem["type"] == "value_error":
            text = ": ".join(filter(None, [key, str(problem["ctx"]["error"])]))
        elif problem["type"] == "union_tag_invalid":
            text = f"{key}.type is {problem['ctx']['tag']!r}, not one of {problem['ctx']['expected_tags']}"
        elif key.endswith("key_env"):  # the value may be the key itself
            text = f"{key} must be the name of an environment variable, in capitals"
        elif problem["type"] == "string_pattern_mismatch" and {"tools", "environment"} & set(path):
            text = f"{key} must be like 'file.py:name', not {repr(problem['input'])[:80]}"
        else:
            expected = "Input should be a table" if problem["type"] == "model_type" else problem["msg"]
            text = f"{key}: {expected}, not {repr(problem['input'])[:80]}"
        lines.setdefault(key, text)
    return "; ".join(lines.values())


def unknown_key(key: str, known: Sequence[str], path: Sequence[int | str] = ()) -> str:
    """Suggests the nearest key: the right name in another table, else a like name in this one or any."""
    *table, name = [part for part in path if isinstance(part, str)] or [key]
    prefix = "".join(f"{part}." for part in table)
    known = list(dict.fromkeys(known))
    if prefix + name in known:
        return f"unknown key {key!r}. It belongs to another `type`."
    siblings = [k.removeprefix(prefix) for k in known if k.startswith(prefix) and k.count(".") == len(table)]
    by_name = {k.rpartition(".")[2]: k for k in sorted(known, key=lambda k: -k.count("."))}
    nearest = (
        [by_name[match] for match in [_OTHER_NAMES.get(name, name)] if match in by_name]
        or [prefix + match for match in get_close_matches(name.lower(), siblings, 1)]
        or [by_name[match] for match in get_close_matches(name.lower(), by_name, 1, cutoff=0.75)]
    )
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"The keys here are: {', '.join(siblings)}."
    return f"unknown key {key!r}. {hint}"


_OTHER_NAMES = {
    "learning_rate": "lr",
    "max_completion_length": "max_tokens",
    "max_grad_norm": "clip",
    "num_generations": "group_size",
}


def _written_path(location: Sequence[int | str], values: Any, keep_last: bool) -> list[int | str]:
    """An error's location without the labels that pydantic adds for the members of a union."""
    path = []
    for part in location:
        if (isinstance(values, dict) and part in values) or (
            isinstance(values, list) and part in range(len(values))
        ):
            path.append(part)
            values = values[part]  # type: ignore[index]
    return [*path, location[-1]] if keep_last and path[-1:] != [location[-1]] else path


def _known_keys(annotation: Any, prefix: str = "") -> Iterator[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name
            yield from _known_keys(field.annotation, f"{prefix}{name}.")
    for member in get_args(annotation):
        yield from _known_keys(member, prefix)
