"""What monitors get of a run: its settings, and an entry for each step and each env's evaluation."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from skerry.config.schema import Config
from skerry.errors import Damaged
from skerry.monitors.samples import sample_items, sample_table
from skerry.records import EvalRecord, StepRecord
from skerry.store.run_store import RunStore

# What the other islands of its run know of a private one anyway.
_OPEN_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("name", "island", "model", "revision", "steps", "seed", "optimizer", "lora"), True),
    **dict.fromkeys(("groups_per_step", "group_size", "max_policy_age"), True),
    "sampling": {"max_tokens", "temperature", "top_k", "top_p"},
    "loss": {"type"},
    "islands": {"mode", "sync_every", "wire", "outer"},
    "envs": {"__all__": {"name": True, "algorithm": {"type"}}},
}


def shown_settings(config: Config) -> dict[str, Any]:
    return config.model_dump(
        mode="json", exclude_none=True, include=_OPEN_SETTINGS if config.is_private else None
    )


@dataclass(frozen=True)
class Entry:
    step: int
    env: str | None  # of an evaluation
    metrics: dict[str, float]
    _read: Callable[..., list[dict[str, Any]]]
    time: float = field(default_factory=time.time)

    @property
    def table(self) -> str:
        """The name of its table of samples."""
        return f"evals/{self.env}" if self.env else "samples"

    def episodes(self) -> list[dict[str, Any]]:
        """Read from the store only now, so that entries that wait for a server take little memory."""
        try:
            return [row for row in self._read(self.step, tokens=False) if self.env in (None, row["env"])]
        except (FileNotFoundError, Damaged):  # deleted by the user, or damaged
            return []

    def samples(self, count: int) -> dict[str, Any] | None:
        """A table of that many of its episodes."""
        return sample_table(sample_items(self.episodes(), count)) if count else None


def step_entry(store: RunStore, record: StepRecord) -> Entry:
    metrics = record.model_dump(exclude={"step", "metrics"}, exclude_none=True) | record.metrics
    return Entry(record.step, None, metrics, store.history.rollouts)


def eval_entry(store: RunStore, record: EvalRecord) -> Entry:
    values = record.metrics | record.model_dump(
        exclude={"step", "env", "basis", "metrics"}, exclude_none=True
    )
    metrics = {f"eval/{record.env}/{name}": value for name, value in values.items()}
    return Entry(record.step, record.env, metrics, store.history.eval_rollouts)


def stored_entries(store: RunStore) -> list[Entry]:
    """Those of earlier starts, which may have failed to deliver some, in the order of their making."""
    steps = [step_entry(store, record) for record in store.history.steps()]
    evals = [eval_entry(store, record) for record in store.history.evals()]
    return sorted([*steps, *evals], key=lambda entry: entry.step)


def main_figure(record: StepRecord) -> str:
    if record.reward is not None:
        return f"reward {record.reward:.3f}"
    return f"loss {record.metrics['loss']:.3f}" if "loss" in record.metrics else "reward none"
