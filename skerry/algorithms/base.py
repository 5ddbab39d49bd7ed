"""The hooks through which an algorithm sees rollouts."""

from collections.abc import Sequence
from math import isclose
from typing import Any, Protocol

from skerry.config.inference import FrozenConfig
from skerry.data.task_set import TaskSet
from skerry.episodes import Episode, Group, ScoringClient, Task


class Env(Protocol):
    """What an algorithm may ask of the env that owns it."""

    async def connect_teacher(self, config: FrozenConfig) -> ScoringClient:
        """A frozen model with the policy's token map. The env closes it."""

    def encode(self, task: Task, preface: str | None = None) -> tuple[int, ...]:
        """The task's prompt, with `preface` added to its system message."""


class Algorithm:
    """Belongs to one env. Override the hooks that you need."""

    def prepare(self, tasks: TaskSet) -> None:
        """Check the training tasks, before anything is started."""

    def extra_text(self, task: Task) -> str:
        """What this algorithm puts into the context besides the prompt and a sampled completion."""
        return ""

    async def setup(self, env: Env) -> None:
        """Connect to whatever the algorithm depends on."""

    async def aclose(self) -> None:
        """Release what `setup` opened, also after a `setup` that failed half-way."""

    async def episode_finished(self, task: Task, episode: Episode, policy: ScoringClient) -> None:
        """Called before the episode is scored."""

    async def group_finished(self, group: Group) -> None:
        """Called once all of the group's episodes are scored, before the filters."""

    def batch_finished(self, groups: Sequence[Group]) -> None:
        """Called with the env's kept and skipped groups, just before the step trains."""

    def values_estimated(self, groups: Sequence[Group]) -> None:
        """In a run with a critic, called after that with the kept groups, whose samples now have `values`."""

    def checkpoint_state(self) -> dict[str, Any]:
        """What a resumed run needs, as JSON values.

        Change it only in `batch_finished`: the other hooks also see groups of steps that are yet to train.
        """
        return {}

    def restore_state(self, state: dict[str, Any]) -> None:
        """Called before `setup`, if `checkpoint_state` returned anything."""


def above(reward: float, baseline: float) -> float:
    """Their difference, or 0 for a rounding error, which Adam would blow up into a full-sized step."""
    return 0.0 if isclose(reward, baseline, rel_tol=1e-12, abs_tol=1e-15) else reward - baseline
