"""On-policy self-distillation: the teacher is the live policy, shown a demonstration before the prompt."""

from dataclasses import dataclass

from skerry.algorithms.base import Algorithm, Env
from skerry.data.columns import column_key
from skerry.data.task_set import TaskSet
from skerry.episodes import Episode, ScoringClient, Task


@dataclass
class Opsd(Algorithm):
    demonstration_column: str
    template: str

    def prepare(self, tasks: TaskSet) -> None:
        tasks.require_values(self.demonstration_column, "opsd")

    def extra_text(self, task: Task) -> str:
        return self.template.replace(
            "{demonstration}", str(task.columns[column_key(self.demonstration_column)])
        )

    async def setup(self, env: Env) -> None:
        self._env = env

    async def episode_finished(self, task: Task, episode: Episode, policy: ScoringClient) -> None:
        prompt = self._env.encode(task, preface=self.extra_text(task))
        for sample in episode.samples:
            sample.ref_logprobs = await policy.score(prompt, sample.completion)
            sample.weigh("ref_kl")
