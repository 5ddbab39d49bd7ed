"""Scoring a policy on an env's held-out tasks."""

from collections.abc import Mapping
from math import sqrt
from statistics import fmean, stdev

from skerry.concurrency import gather
from skerry.envs.metrics import group_metrics, why_unscored
from skerry.envs.train_env import TrainEnv
from skerry.episodes import Client, Completion, Group, Request
from skerry.errors import UserError
from skerry.records import EvalRecord


class Replay:
    """A client that answers from completions sampled earlier."""

    def __init__(self, completions: Mapping[Request, Completion]) -> None:
        self._completions = completions

    async def generate(self, request: Request) -> Completion:
        return self._completions[request]


async def evaluate_env(
    env: TrainEnv, client: Client, step: int, limit: int | None = None
) -> tuple[EvalRecord, list[Group]]:
    groups = await gather(env.eval_rollout(i, client, step) for i in range(len(env.eval_tasks))[:limit])
    episodes = [episode for group in groups for episode in group.episodes]
    scored = [episode.reward for episode in episodes if episode.reward is not None]
    if not scored:
        raise UserError(f"no sample in the evaluation of {env.name!r} got a score: {why_unscored(episodes)}")
    # A sample without a score counts as the worst, so failing cannot raise the mean.
    rewards = scored + [min(0, *scored)] * (len(episodes) - len(scored))
    record = EvalRecord(
        step=step,
        env=env.name,
        basis=env.eval_basis,
        reward=fmean(rewards),
        standard_error=stdev(rewards) / sqrt(len(rewards)) if len(rewards) > 1 else None,
        scored=len(scored),
        total=len(episodes),
        metrics=group_metrics(groups),
    )
    return record, groups
