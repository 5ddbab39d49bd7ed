"""Scoring groups with an env's rewards, so that one bad sample or a service's outage spoils no others."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Awaitable, Callable, Sequence

from skerry.concurrency import gather
from skerry.config.inference import FrozenConfig
from skerry.config.schema import RewardConfig
from skerry.data.task_set import TaskSet
from skerry.episodes import ENVIRONMENT, Episode, Group
from skerry.errors import UserError
from skerry.rewards.calling import Reply
from skerry.rewards.judge import Chat, Judge
from skerry.rewards.keywords import Context, Keywords
from skerry.rewards.pool import InProcess, Pool, WorkerPool
from skerry.user_code import source_file

logger = logging.getLogger(__name__)


class Reward:
    """One function, bound to a pool and to the columns of each task set."""

    def __init__(self, config: RewardConfig, pool: Pool, keywords: dict[str, Keywords]) -> None:
        self.config = config
        self._pool = pool
        self._keywords = keywords
        self._slots = asyncio.Semaphore(config.max_concurrent or 2**30)

    async def score(self, split: str, context: Context, group: Group) -> None:
        """Fill in each episode's score or error under this reward's name."""
        if not (episodes := [episode for episode in group.episodes if episode.ending != "failed"]):
            return
        results = [(episodes, await self.call(split, context, episodes))]
        if results[0][1].error and len(episodes) > 1:
            # Find the culprits alone, then score the rest together if possible, as a reward may compare them.
            alone = await gather(self.call(split, context, [episode]) for episode in episodes)
            results = [([episode], reply) for episode, reply in zip(episodes, alone, strict=True)]
            rest = [episode for episode, reply in zip(episodes, alone, strict=True) if not reply.error]
            if len(rest) > 1 and not (together := await self.call(split, context, rest)).error:
                results = [result for result in results if result[1].error] + [(rest, together)]
        for members, reply in results:
            group.metrics += reply.metrics
            for index, episode in enumerate(members):
                if error := reply.error or reply.sample_errors.get(index):
                    episode.errors[self.config.name] = error
                else:
                    episode.scores[self.config.name] = reply.scores[index]
                    episode.extras |= {k: v[index] for k, v in reply.extras.items() if len(v) == len(members)}

    async def call(self, split: str, context: Context, episodes: Sequence[Episode]) -> Reply:
        config = self.config
        keywords = self._keywords[split].build(context, episodes)
        async with self._slots:
            deadline, pause = None, 0.25
            while True:
                reply = await self._pool.call(
                    config.function, keywords, len(episodes), config.timeout_seconds
                )
                if reply.misuse:
                    raise UserError(f"reward {config.name!r} {reply.misuse}")
                if not reply.outage:
                    return reply
                if deadline is None:
                    deadline = time.monotonic() + config.outage_seconds
                    logger.warning("Reward %r waits for its service: %s", config.name, reply.outage)
                if time.monotonic() >= deadline:
                    raise UserError(
                        f"reward {config.name!r} could not reach its service for "
                        f"outage_seconds = {config.outage_seconds:g}: {reply.outage}"
                    )
                await asyncio.sleep(min(pause, deadline - time.monotonic()))
                pause = min(2 * pause, 15)


class Scorer:
    def __init__(
        self, configs: Sequence[RewardConfig], workers: int | None, on_error: float | None = None
    ) -> None:
        """`on_error` is the reward of an episode whose environment failed."""
        self.rewards: list[Reward] = []
        self._configs, self._on_error = configs, on_error
        self._workers = min(8, max(2, os.cpu_count() or 1)) if workers is None else workers
        self._pools: list[Pool] = []

    async def start(
        self, splits: dict[str, TaskSet], connect_judge: Callable[[FrozenConfig], Awaitable[Chat]]
    ) -> None:
        # A pool for each folder, because the files in two may import different neighbours of one name.
        by_pool: dict[object, list[RewardConfig]] = {}
        for config in self._configs:
            folder = getattr(source_file(config.function), "parent", None)
            by_pool.setdefault(config.name if config.judge else folder, []).append(config)
        for configs in by_pool.values():
            references = [config.function for config in configs]
            pool: Pool
            if configs[0].judge:
                pool = Judge(configs[0], await connect_judge(configs[0].judge))
            else:
                pool = WorkerPool(references, self._workers) if self._workers else InProcess(references)
            self._pools.append(pool)
            signatures = await pool.start()
            for config in configs:
                signature = signatures[config.function]
                keywords = {split: Keywords(config, signature, tasks) for split, tasks in splits.items()}
                self.rewards.append(Reward(config, pool, keywords))

    def close(self) -> None:
        self.rewards.clear()
        while self._pools:
            self._pools.pop().close()

    async def score(self, split: str, context: Context, group: Group) -> None:
        await gather(reward.score(split, context, group) for reward in self.rewards)
        for episode in group.episodes:
            episode.reward = self._total(episode)

    def _total(self, episode: Episode) -> float | None:
        if episode.ending == "failed":
            return self._on_error
        has_own = all(config.name != ENVIRONMENT for config in self._configs)
        parts = [own] if has_own and (own := episode.scores.get(ENVIRONMENT)) is not None else []
        for config in self._configs:
            score = episode.scores.get(config.name)
            if config.name in episode.errors:
                if not isinstance(config.on_error, float):
                    return None
                score = config.on_error
            if score is not None:
                parts.append(config.weight * score)
        return math.fsum(parts) if parts else None
