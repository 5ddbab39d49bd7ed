"""The JSON in which requests, samples and results pass between processes."""

import json
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel, TypeAdapter

from skerry.episodes import Completion, Request, Sample

read_request = TypeAdapter(Request).validate_python
read_completion = TypeAdapter(Completion).validate_python
read_sample = TypeAdapter(Sample).validate_python


def to_json(value: Any) -> str:
    """Floats come back bit for bit, infinities included."""
    return json.dumps(value, default=_plain, separators=(",", ":"))


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return list(value)
