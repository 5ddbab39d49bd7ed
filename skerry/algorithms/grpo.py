"""GRPO (Shao et al. 2024): A = R - mean(R), optionally over the standard deviation of R."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from skerry.algorithms.base import Algorithm, above
from skerry.episodes import Episode, Group


@dataclass
class Grpo(Algorithm):
    scale: str = "none"
    length_penalty: bool = False

    async def group_finished(self, group: Group) -> None:
        if rewards := self._rewards(group):
            mean = fmean(rewards)
            divisor = _spread(rewards) if self.scale == "group" else 1
            for (episode, _), reward in zip(group.scored, rewards, strict=True):
                episode.credit(above(reward, mean) / divisor)

    def batch_finished(self, groups: Sequence[Group]) -> None:
        if self.scale == "batch":
            divisor = _spread([reward for group in groups for reward in self._rewards(group)])
            for episode, _ in (scored for group in groups for scored in group.scored):
                episode.credit((episode.advantage or 0) / divisor)

    def _rewards(self, group: Group) -> list[float]:
        rewards = [reward for _, reward in group.scored]
        if not (rewards and self.length_penalty):
            return rewards
        sizes = [_size(episode) for episode, _ in group.scored]
        most_out, most_in, most_turns = (max(1, *column) for column in zip(*sizes, strict=True))
        # Scaled by the mean reward, so that a group that mostly fails is not pushed to give up early.
        scale = max(fmean(rewards), 0)
        return [
            reward - scale * (0.25 * out / most_out + 0.1 * read / most_in + 0.1 * turns / most_turns)
            for reward, (out, read, turns) in zip(rewards, sizes, strict=True)
        ]


def _spread(rewards: Sequence[float]) -> float:
    return (stdev(rewards) if len(rewards) > 1 else 0) + 1e-4


def _size(episode: Episode) -> tuple[int, int, int]:
    """Tokens written, tokens read and turns. The last sample holds all that was read."""
    read = sum(len(sample.ids) - sum(sample.sampled) for sample in episode.samples[-1:])
    return len(episode.sampled_ids), read, episode.turns
