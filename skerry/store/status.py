"""A run as `skerry status` reports it."""

from typing import Any

from pydantic import BaseModel

from skerry.records import EvalRecord, StepRecord
from skerry.store.run_store import RunStore, State


class Status(BaseModel):
    run: str
    id: str
    state: State
    error: str | None
    step: int
    model_uri: str | None
    weights_sha256: str | None  # of the newest checkpoint's weights
    checkpoints: list[int]
    steps: list[StepRecord]
    evals: list[EvalRecord]

    def __getitem__(self, key: str) -> Any:
        """The fields as `skerry status --json` has them."""
        return self.model_dump(include={key})[key]


def read_status(store: RunStore) -> Status:
    info, has_writer, attempt = store.require_info(), store.has_writer(), store.last_attempt()
    state = attempt.state if attempt else "running"
    steps, checkpoints = store.history.steps(), store.checkpoints.steps()
    step = steps[-1].step if steps else info.origin.step if info.origin else 0
    manifest = store.checkpoints.manifest(checkpoints[-1]) if checkpoints else None
    return Status(
        run=str(store.root),
        id=info.id,
        state="stopped" if state == "running" and not has_writer else state,
        error=attempt.error if attempt else None,
        step=step,
        model_uri=store.model_uri(step),
        weights_sha256=manifest.files["weights.safetensors"].sha256 if manifest else None,
        checkpoints=checkpoints,
        steps=steps,
        evals=store.history.evals(),
    )
