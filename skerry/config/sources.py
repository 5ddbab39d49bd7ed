"""Settings of the places that tasks come from, other than files."""

from typing import Annotated, Any

from pydantic import BaseModel, Discriminator, JsonValue, NonNegativeInt, PositiveInt, Tag

from skerry.config.section import Section


class HubData(Section):
    hub: str
    """A Hugging Face data set."""
    subset: str | None = None
    """Its configuration's name."""
    split: str | None = None
    """By default `train`, and `test` for `eval_data`."""
    revision: str | None = None
    """A branch, tag or commit."""


class GymData(Section):
    reasoning_gym: str
    """The name of a reasoning-gym task."""
    size: PositiveInt = 1000
    """Tasks to generate."""
    seed: int = 0
    """`eval_data` derives another from the same number."""
    args: dict[str, JsonValue] = {}
    """The task's own settings."""


class TasksetData(Section):
    taskset: str
    """A verifiers taskset: an installed one's id, or `file.py:Class`."""
    start: NonNegativeInt = 0
    """The index of the first task to take."""
    size: PositiveInt | None = None
    """Tasks to take. All by default."""
    args: dict[str, JsonValue] = {}
    """The taskset's own settings."""


def source_kind(value: Any) -> str:
    """The brackets keep pydantic's label of a union member apart from the key of the same name."""
    if not isinstance(value, dict | BaseModel):
        return "<file>"
    return next((f"<{key}>" for key in ("reasoning_gym", "taskset") if key in dict(value)), "<hub>")


DataSource = Annotated[
    Annotated[str, Tag("<file>")]
    | Annotated[HubData, Tag("<hub>")]
    | Annotated[GymData, Tag("<reasoning_gym>")]
    | Annotated[TasksetData, Tag("<taskset>")],
    Discriminator(source_kind),
]
