"""Role-conditioned advantages: A = R - b, then b <- decay * b + (1 - decay) * R, with one b for each role."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from skerry.algorithms.base import Algorithm, above
from skerry.episodes import Group


@dataclass
class Rae(Algorithm):
    decay: float = 0.95
    baselines: dict[str, float] = field(default_factory=dict)

    async def group_finished(self, group: Group) -> None:
        """An estimate for the filters. It moves no baseline, as the group may never be trained."""
        self._credit(group, dict(self.baselines))

    def batch_finished(self, groups: Sequence[Group]) -> None:
        """In the order of the draws, so that the baselines do not depend on which episode ended first."""
        for group in groups:
            self._credit(group, self.baselines)

    def checkpoint_state(self) -> dict[str, Any]:
        return self.baselines

    def restore_state(self, state: dict[str, Any]) -> None:
        self.baselines = state

    def _credit(self, group: Group, baselines: dict[str, float]) -> None:
        for episode, reward in group.scored:
            baseline = baselines.get(episode.role, 0.0)
            episode.credit(above(reward, baseline))
            baselines[episode.role] = self.decay * baseline + (1 - self.decay) * reward
