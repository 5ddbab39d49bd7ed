"""Maximum-likelihood RL: A = (R - mean(R)) / mean(R), which weighs hard tasks up."""

from statistics import fmean

from skerry.algorithms.base import Algorithm, above
from skerry.episodes import Group
from skerry.errors import UserError


class MaxRl(Algorithm):
    async def group_finished(self, group: Group) -> None:
        rewards = [reward for _, reward in group.scored] or [0.0]
        if min(rewards) < 0:
            raise UserError(f"max_rl needs rewards from 0, but env {group.draw.env!r} gave {min(rewards):g}")
        mean = fmean(rewards)
        for episode, reward in group.scored:
            episode.credit(above(reward, mean) / mean if mean > 0 else 0.0)
