"""GRPO (Shao et al. 2024) without the division by the standard deviation: A = R - mean(R)."""

from math import isclose
from statistics import fmean

from skerry.algorithms.base import Algorithm
from skerry.episodes import Group


class Grpo(Algorithm):
    async def group_finished(self, group: Group) -> None:
        if not group.scored:
            return
        mean = fmean(reward for _, reward in group.scored)
        for episode, reward in group.scored:
            # Adam would blow a rounding error up into a full-sized step.
            episode.credit(0.0 if isclose(reward, mean, rel_tol=1e-12, abs_tol=1e-15) else reward - mean)
