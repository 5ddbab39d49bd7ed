"""What a run records about its steps and evaluations."""

from pydantic import BaseModel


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
    reward: float
    standard_error: float | None
    scored: int
    total: int
    metrics: dict[str, float]

    def __str__(self) -> str:
        error = "" if self.standard_error is None else f" +/- {self.standard_error:.3f}"
        return f"{self.env}: held-out reward {self.reward:.3f}{error} ({self.scored} of {self.total} scored)"
