"""What a finished run scored."""

from math import isfinite
from statistics import fmean

from skerry.errors import UserError
from skerry.store.status import Status

FINAL_REWARD = "eval_reward"


def score(status: Status, objective: str) -> float:
    last, evals = status.steps[-1], [record for record in status.evals if record.step == status.step]
    figures = last.model_dump(exclude={"step", "metrics"}, exclude_none=True) | last.metrics
    for record in evals:
        of_env = record.metrics | {"reward": record.reward}
        figures |= {f"eval/{record.env}/{name}": value for name, value in of_env.items()}
    if evals:
        figures[FINAL_REWARD] = fmean(record.reward for record in evals)
    if objective not in figures or not isfinite(figures[objective]):
        raise UserError(f"its last step has no figure {objective!r}; it has: {', '.join(sorted(figures))}")
    return float(figures[objective])
