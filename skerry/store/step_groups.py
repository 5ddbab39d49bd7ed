"""One step's groups, as `skerry status --step` reports them."""

from typing import Any

from pydantic import BaseModel, Json

from skerry.errors import UserError
from skerry.store.run_store import RunStore


class StoredEpisode(BaseModel):
    completion: str
    truncated: bool
    reward: float | None
    advantage: float | None
    scores: dict[str, float | None]
    errors: dict[str, str]
    extras: dict[str, str]
    # These are None for a single turn, and missing from the earliest runs' files.
    agent: str | None = None
    ending: str | None = None
    messages: Json[list[dict[str, Any]]] | None = None


class StoredGroup(BaseModel):
    env: str
    draw: int
    retry: int
    place: str
    prompt: str
    rejected_by: str | None
    episodes: list[StoredEpisode]


class StepGroups(BaseModel):
    run: str
    step: int
    groups: list[StoredGroup]


def read_groups(store: RunStore, step: int | None) -> StepGroups:
    """By default, those of the last step. A step that stopped the run has groups too, but no record."""
    store.require_info()
    try:
        step = _recorded(store)[-1] if step is None else step
        rows = store.history.rollouts(step, tokens=False)
    except FileNotFoundError:
        steps = _recorded(store)
        why = "their file was deleted" if step in steps else f"its steps are {steps[0]} to {steps[-1]}"
        raise UserError(f"{store.root} has no episodes of step {step}; {why}") from None
    groups: dict[tuple[str, int, int], StoredGroup] = {}
    for row in rows:
        group = groups.setdefault((row["env"], row["draw"], row["retry"]), StoredGroup(**row, episodes=[]))
        group.episodes.append(StoredEpisode(**row))
    return StepGroups(run=str(store.root), step=step, groups=list(groups.values()))


def _recorded(store: RunStore) -> list[int]:
    if steps := [record.step for record in store.history.steps(with_metrics=False)]:
        return steps
    raise UserError(f"{store.root} has not finished a step")
