"""Keeping rollouts in flight: the present step's, and as many steps' ahead as the policy's age allows."""

import asyncio
from collections.abc import Mapping, Sequence

from skerry.concurrency import gather
from skerry.episodes import Draw, Group, ScoringClient
from skerry.run.batch import Batch
from skerry.run.draws import Cursor, Drawer
from skerry.run.plan import Plan


class Rollouts:
    """A step's groups start at most `max_policy_age` publishes before it trains, so none gets too old."""

    batch: Batch

    def __init__(self, plan: Plan, cursors: Mapping[str, Cursor], ahead: Sequence[Draw]) -> None:
        self._plan = plan
        sizes = {name: len(env.tasks) for name, env in plan.envs.items()}
        self.drawer = Drawer(plan.config, sizes, cursors)
        self.ahead = [
            draw for draw in ahead if draw.task < sizes.get(draw.env, 0)
        ]  # a fork's data may differ
        self._running: dict[Draw, asyncio.Task[Group]] = {}

    def begin(self, step: int) -> None:
        config = self._plan.config
        size, self._step = config.groups_per_step, step
        self._lead = size * min(config.max_policy_age, config.steps - step)
        draws = self.ahead + [self.drawer.draw() for _ in range(size + self._lead - len(self.ahead))]
        filters = {name: env.filters for name, env in self._plan.envs.items()}
        self.batch, self.ahead = Batch(config, draws[:size], self.drawer, filters), draws[size:]

    async def generate(self, env: str, policy: ScoringClient) -> list[Group]:
        """One env's pending groups. Those of all envs start together, so that the engine batches them."""
        size = self._plan.config.groups_per_step
        ahead = {draw: self._step + 1 + index // size for index, draw in enumerate(self.ahead[: self._lead])}
        for draw, step in (dict.fromkeys(self.batch.pending, self._step) | ahead).items():
            if draw not in self._running:
                task = asyncio.create_task(self._plan.envs[draw.env].rollout(draw, policy, step - 1))
                # Its error is raised when its turn comes; if that never does, asyncio should not print it.
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
                self._running[draw] = task
        draws = [draw for draw in self.batch.pending if draw.env == env]
        try:
            return await gather(self._running[draw] for draw in draws)
        except BaseException:
            for draw in draws:
                del self._running[draw]
            raise

    def filter(self) -> None:
        batch = self.batch
        batch.admit({draw: self._running.pop(draw).result() for draw in batch.pending})
        if not batch.pending:
            self.drawer.observe(batch.groups)
            for name, env in self._plan.envs.items():
                env.finish_batch([group for group in batch.counted if group.draw.env == name])
