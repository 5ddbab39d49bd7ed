"""Scoring a policy on an env's held-out tasks."""

import asyncio
from collections.abc import Mapping
from math import comb, sqrt
from statistics import fmean, stdev

from skerry.config.schema import EvalConfig
from skerry.envs.metrics import group_metrics, why_unscored
from skerry.envs.train_env import TrainEnv
from skerry.envs.winding_up import wind_up
from skerry.episodes import Client, Completion, Group, Request
from skerry.errors import UserError
from skerry.records import EvalRecord


class Replay:
    """A client that answers from completions sampled earlier, and passes any other request on."""

    def __init__(self, completions: Mapping[Request, Completion], live: Client) -> None:
        self._completions, self._live = completions, live

    async def generate(self, request: Request) -> Completion:
        return self._completions.get(request) or await self._live.generate(request)


async def evaluate_env(
    env: TrainEnv, client: Client, config: EvalConfig, step: int, limit: int | None = None
) -> tuple[EvalRecord, list[Group]]:
    groups = await _play(env, client, step, limit)
    episodes = [episode for group in groups for episode in group.episodes]
    scored = [episode.reward for episode in episodes if episode.reward is not None]
    if not scored:
        raise UserError(f"no sample in the evaluation of {env.name!r} got a score: {why_unscored(episodes)}")
    # A sample without a score counts as the worst, so failing cannot raise the mean.
    worst, n = min(0, *scored), config.samples
    # With several agents, a play counts as the mean of theirs.
    by_task = [
        [fmean(worst if e.reward is None else e.reward for e in play) for play in group.plays]
        for group in groups
    ]
    means = list(map(fmean, by_task))
    metrics = group_metrics(groups) | {f"avg@{n}": fmean(means)}
    correct = [
        sum(
            reward >= config.pass_reward and all(episode.reward is not None for episode in play)
            for play, reward in zip(group.plays, rewards, strict=True)
        )
        for group, rewards in zip(groups, by_task, strict=True)
    ]
    for k in sorted({n, *(2**power for power in range(n.bit_length()))}):
        chances = [1 - comb(n - c, k) / comb(n, k) for c in correct]
        metrics[f"pass@{k}"] = fmean(chances)
        if (error := _standard_error(chances)) is not None:
            metrics[f"pass@{k}_standard_error"] = error
    record = EvalRecord(
        step=step,
        env=env.name,
        basis=env.eval_basis,
        reward=fmean(means),
        standard_error=_standard_error(means),
        scored=len(scored),
        total=len(episodes),
        metrics=metrics,
    )
    return record, groups


async def _play(env: TrainEnv, client: Client, step: int, limit: int | None) -> list[Group]:
    tasks = [
        asyncio.create_task(env.eval_rollout(i, client, step)) for i in range(len(env.eval_tasks))[:limit]
    ]
    try:
        return await asyncio.gather(*tasks)
    except (Exception, asyncio.CancelledError) as error:
        first = error
    raise await wind_up(first, tasks, [env], step=None)


def _standard_error(by_task: list[float]) -> float | None:
    """Over tasks, since the samples of one task are not independent."""
    return stdev(by_task) / sqrt(len(by_task)) if len(by_task) > 1 else None
