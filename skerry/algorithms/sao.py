"""Single-rollout asynchronous optimization: a critic is the baseline, so one episode a task is enough.

Over the L tokens that the model generated, with the reward on the last:
d[t] = r[t] + V[t+1] - V[t] and A[t] = d[t] + lambda * A[t+1], where lambda = max(0, 1 - 1 / (1.5 L)).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean

from skerry.algorithms.base import Algorithm
from skerry.config.learning import CriticConfig
from skerry.episodes import Episode, Group
from skerry.errors import UserError


@dataclass
class Sao(Algorithm):
    critic: CriticConfig

    async def group_finished(self, group: Group) -> None:
        low, high = self.critic.reward_range
        for episode, reward in group.scored:
            if not low <= reward <= high:
                raise UserError(
                    f"env {group.draw.env!r} gave a reward of {reward:g}, outside sao's "
                    f"critic.reward_range = [{low:g}, {high:g}]"
                )
            for sample in episode.samples:
                sample.outcome = reward
                sample.weigh("rl")

    def values_estimated(self, groups: Sequence[Group]) -> None:
        for episode, reward in (scored for group in groups for scored in group.scored):
            if episode.samples:
                _credit(episode, reward)


def advantages(values: Sequence[float], reward: float) -> list[float]:
    """`values[t]` is the critic's estimate before token t."""
    decay = max(0.0, 1 - 1 / (1.5 * len(values)))
    found, following, advantage = [], reward, 0.0
    for value in reversed(values):
        advantage = following - value + decay * advantage
        found.append(advantage)
        following = value
    return found[::-1]


def _credit(episode: Episode, reward: float) -> None:
    """An episode's samples are one trajectory, in which the replies are no steps."""
    values = [value for s in episode.samples for value in compress(s.values or (), s.sampled)]
    found = advantages(values, reward)
    episode.advantage, stream = fmean(found), iter(found)
    for sample in episode.samples:
        sample.advantages = [next(stream) if is_own else 0.0 for is_own in sample.sampled]
