"""Noticing that a run cannot learn, and stopping it with the likely cause."""

import logging
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel

from skerry.config.environments import GROUP_CHECK
from skerry.envs.metrics import culprit, first_error, why_unscored
from skerry.episodes import Episode, Group
from skerry.errors import UserError

logger = logging.getLogger(__name__)

FAILURE_STEPS = 5
FAILURE_SHARE = 0.1
IDLE_STEPS = 10


class Health(BaseModel):
    """Recent steps in brief. It is checkpointed, so a resumed run stops where an unbroken one does."""

    failures: list[dict[str, tuple[int, int]]] = []  # for each step and env: left out by errors, and all
    means: list[float] = []
    best_mean: float | None = None  # over IDLE_STEPS steps
    lowest: float | None = None  # of any episode, as is the highest
    highest: float | None = None
    idle_steps: int = 0
    warned_of_truncation: bool = False

    def after_rollouts(self, groups: Sequence[Group]) -> "Health":
        # An outage whose group was played again has hidden nothing from the reward.
        groups = [group for group in groups if group.rejected_by != GROUP_CHECK]
        episodes = [episode for group in groups for episode in group.episodes]
        judged = [episode for episode in episodes if episode.scores or episode.errors]
        if judged and not self.failures and all(s is None for e in judged for s in e.scores.values()):
            raise UserError(f"no sample of the first step got a score: {why_unscored(judged)}")
        health = self.model_copy(deep=True)
        health._count_failures(groups)
        if rewards := [episode.reward for episode in episodes if episode.reward is not None]:
            health._track_rewards(rewards)
        truncated = fmean(episode.truncated for episode in episodes)
        if truncated > 0.25 and not self.warned_of_truncation:
            logger.warning("%.0f%% of this step's samples were cut off at max_tokens.", 100 * truncated)
            health.warned_of_truncation = True
        return health

    def after_update(self, changed: bool, ever_changed: bool, episodes: Sequence[Episode]) -> "Health":
        idle = 0 if changed else self.idle_steps + 1
        if idle >= IDLE_STEPS and not (ever_changed and self._is_at_its_best()):
            mean = f"{fmean(self.means):.3g}" if self.means else "unknown"
            raise UserError(
                f"{idle} steps in a row had no learning signal (mean reward {mean}). Likely causes: the "
                "reward gives every sample of a group the same score, the tasks are too hard or too easy, "
                "max_tokens cuts the answers off, or the temperature is too low."
                + (f" Also, {error}." if (error := first_error(episodes)) else "")
            )
        return self.model_copy(update={"idle_steps": idle})

    def _count_failures(self, groups: Sequence[Group]) -> None:
        by_env: dict[str, list[Episode]] = {}
        for group in groups:
            by_env.setdefault(group.draw.env, []).extend(group.episodes)
        lost = {
            env: [e for e in episodes if e.errors and e.reward is None] for env, episodes in by_env.items()
        }
        latest = {env: (len(lost[env]), len(episodes)) for env, episodes in by_env.items()}
        self.failures = [*self.failures, latest][-FAILURE_STEPS:]
        for env, episodes in by_env.items():
            for name, count in Counter(name for episode in episodes for name in episode.errors).items():
                error = next(episode.errors[name] for episode in episodes if name in episode.errors)
                logger.warning("On %d of %d samples, %s %s", count, len(episodes), culprit(name), error)
            failed, total = map(sum, zip(*(step.get(env, (0, 0)) for step in self.failures), strict=True))
            if lost[env] and len(self.failures) == FAILURE_STEPS and failed > FAILURE_SHARE * total:
                raise UserError(
                    f"{failed} of the {total} samples of env {env!r} in the last {FAILURE_STEPS} steps were "
                    f"left out: {first_error(lost[env])}. Mend it, or set its on_error to a score."
                )

    def _track_rewards(self, rewards: list[float]) -> None:
        seen = [*rewards, *(value for value in (self.lowest, self.highest) if value is not None)]
        self.lowest, self.highest = min(seen), max(seen)
        self.means = [*self.means, fmean(rewards)][-IDLE_STEPS:]
        if len(self.means) == IDLE_STEPS and (self.best_mean is None or fmean(self.means) > self.best_mean):
            self.best_mean = fmean(self.means)

    def _is_at_its_best(self) -> bool:
        if self.best_mean is None or self.lowest is None or self.highest is None:
            return False
        margin = 0.05 * (self.highest - self.lowest)
        return self.lowest + margin < fmean(self.means) >= self.best_mean - margin
