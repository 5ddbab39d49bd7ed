"""What a run records about its steps and evaluations."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pydantic import BaseModel


class Subscriptable(BaseModel):
    def __getitem__(self, key: str) -> Any:
        """The fields as `skerry status --json` has them."""
        return self.model_dump(include={key})[key]


class StepRecord(BaseModel):
    step: int
    reward: float | None
    seconds: float
    completion_tokens: int
    mismatch_kl: float | None
    policy_version: int
    metrics: dict[str, float]


class EvalRecord(BaseModel):
    step: int
    env: str
    basis: str  # a hash of the tasks and sampling settings
    reward: float
    standard_error: float | None
    scored: int
    total: int
    metrics: dict[str, float]

    def __str__(self) -> str:
        error = "" if self.standard_error is None else f" +/- {self.standard_error:.3f}"
        passes = [f", {name} {v:.3f}" for name, v in self.metrics.items() if re.fullmatch(r"pass@\d+", name)]
        figures = f"{self.reward:.3f}{error}{''.join(passes) if len(passes) > 1 else ''}"
        return f"{self.env}: held-out reward {figures} ({self.scored} of {self.total} scored)"


def comparable(evals: Sequence[EvalRecord]) -> list[EvalRecord]:
    """The evaluations that were made like the newest."""
    by_step: dict[int, set[tuple[str, str]]] = {}
    for record in evals:
        by_step.setdefault(record.step, set()).add((record.env, record.basis))
    return [record for record in evals if by_step[record.step] == by_step[evals[-1].step]]


def best_step(evals: Sequence[EvalRecord], after: int) -> int | None:
    """The step with the best mean over envs; the later of equals."""
    by_step: dict[int, list[float]] = {}
    for record in comparable(evals):
        if record.step > after:
            by_step.setdefault(record.step, []).append(record.reward)
    return max(reversed(by_step), key=lambda step: fmean(by_step[step]), default=None)
