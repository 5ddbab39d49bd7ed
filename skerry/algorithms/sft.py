"""Supervised fine-tuning: cross-entropy on a frozen model's samples, or on a file's own completions."""

from dataclasses import dataclass

from skerry.algorithms.base import Algorithm
from skerry.episodes import Episode, ScoringClient, Task


@dataclass
class Sft(Algorithm):
    completion_column: str

    async def episode_finished(self, task: Task, episode: Episode, policy: ScoringClient) -> None:
        for sample in episode.samples:
            sample.weigh("ce")
