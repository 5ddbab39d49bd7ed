"""RLOO (Ahmadian et al. 2024): A = R - the mean of the group's other rewards."""

from math import fsum

from skerry.algorithms.base import Algorithm, above
from skerry.episodes import Group


class Rloo(Algorithm):
    async def group_finished(self, group: Group) -> None:
        total, others = fsum(reward for _, reward in group.scored), len(group.scored) - 1
        for episode, reward in group.scored:
            episode.credit(above(reward, (total - reward) / others) if others else 0.0)
