"""On-policy distillation (Agarwal et al. 2024): reverse KL to a frozen teacher on the policy's ids."""

from dataclasses import dataclass

from skerry.algorithms.base import Algorithm, Env
from skerry.config.inference import FrozenConfig
from skerry.episodes import Episode, ScoringClient, Task


@dataclass
class Opd(Algorithm):
    teacher: FrozenConfig

    async def setup(self, env: Env) -> None:
        self._teacher = await env.connect_teacher(self.teacher)

    async def episode_finished(self, task: Task, episode: Episode, policy: ScoringClient) -> None:
        for sample in episode.samples:
            sample.ref_logprobs = await self._teacher.score(sample.prompt, sample.completion)
            sample.weigh("ref_kl")
