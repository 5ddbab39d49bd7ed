"""A sweep's trials in words."""

import json

from skerry.store.sweep_store import SweepStatus, Trial
from skerry.terminal import one_line


def describe_trial(trial: Trial, objective: str) -> str:
    values = ", ".join(
        f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in trial.values.items()
    )
    if trial.objective is not None:
        return f"trial {trial.number} ({values}): {objective} {trial.objective:.4g}"
    errors = one_line("; ".join(dict.fromkeys(trial.errors.values())))
    return f"trial {trial.number} ({values}): {f'failed: {errors}' if errors else 'not finished'}"


def describe_best(status: SweepStatus) -> str:
    if status.best is None:
        return "No trial has finished."
    runs = "".join(f"\n  {one_line(run)}" for run in status.best_runs)
    return f"Best: {describe_trial(status.trials[status.best], status.objective)}{runs}"
