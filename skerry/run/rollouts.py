"""Keeping rollouts in flight: the present step's, and as many steps' ahead as the policy's age allows."""

import asyncio
from collections.abc import Collection, Mapping, Sequence

from skerry.concurrency import cancel
from skerry.envs.terminal import TerminalError
from skerry.envs.winding_up import counters, wind_up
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
        # A fork's data may differ.
        self.ahead = [draw for draw in ahead if draw.task < sizes.get(draw.env, 0)]
        self._running: dict[Draw, asyncio.Task[Group]] = {}

    def begin(self, step: int) -> None:
        config = self._plan.config
        size, self._step = config.groups_per_step, step
        self._first_error: Exception | None = None
        for env in self._plan.envs.values():
            if env.secrlenv:
                env.secrlenv.begin_step()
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
                self._running[draw] = asyncio.create_task(self._play(draw, policy, step))
                # Its error is raised when its turn comes; if that never does, asyncio should not print it.
                self._running[draw].add_done_callback(lambda done: done.cancelled() or done.exception())
        tasks = {draw: self._running[draw] for draw in self.batch.pending if draw.env == env}
        try:
            await self._until_done_or_terminal(tasks.values())
            return [task.result() for task in tasks.values()]
        except OSError:
            if not self._first_error:  # it may pass, and the task's retry then plays this env's groups anew
                await cancel(self._running.pop(draw) for draw in tasks)
                raise
            first: BaseException = self._first_error
        except (Exception, asyncio.CancelledError) as error:
            first = error if isinstance(error, asyncio.CancelledError) else self._first_error or error
        raise await self._wind_up(first)

    def filter(self) -> None:
        batch, envs = self.batch, self._plan.envs
        try:
            batch.admit({draw: self._running.pop(draw).result() for draw in batch.pending})
        except TerminalError:
            draw = batch.groups[-1].draw
            if secrlenv := envs[draw.env].secrlenv:
                secrlenv.count_untrainable(draw)
            raise
        if not batch.pending:
            batch.counters = counters(envs.values())
            self.drawer.observe(batch.groups)
            for name, env in envs.items():
                env.finish_batch([group for group in batch.counted if group.draw.env == name])

    async def filter_or_wind_up(self) -> None:
        try:
            return self.filter()
        except Exception as error:
            first = error
        raise await self._wind_up(first)

    async def _play(self, draw: Draw, policy: ScoringClient, step: int) -> Group:
        try:
            return await self._plan.envs[draw.env].rollout(draw, policy, step - 1)
        except Exception as error:
            if step == self._step and not isinstance(error, OSError):
                self._first_error = self._first_error or error
            raise

    async def _until_done_or_terminal(self, tasks: Collection[asyncio.Task[Group]]) -> None:
        """An error in another env's groups ends the step too, so it does not wait for this env's."""
        ended, awaited = asyncio.Queue[asyncio.Task[Group]](), set(tasks)
        for draw in self.batch.pending:  # once, where asyncio.wait would visit them all as each one ends
            self._running[draw].add_done_callback(ended.put_nowait)
        while awaited and not self._first_error:
            if (task := await ended.get()) in awaited:
                awaited.remove(task)
                task.result()
        if self._first_error:
            raise self._first_error

    async def _wind_up(self, error: BaseException) -> BaseException:
        tasks, self._running = list(self._running.values()), {}
        return await wind_up(error, tasks, self._plan.envs.values(), self._step)
