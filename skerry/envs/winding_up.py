"""Ending an attempt at some groups so that nothing of it lives on, before its first error is raised."""

import asyncio
import logging
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from skerry.envs.terminal import CANCELLED_DRAIN_SECONDS, DRAIN_SECONDS, TerminalError, drain
from skerry.envs.train_env import TrainEnv

logger = logging.getLogger(__name__)


def counters(envs: Iterable[TrainEnv]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for env in envs:
        totals.update(env.secrlenv.counters() if env.secrlenv else {})
    return dict(totals)


async def wind_up(
    error: BaseException, tasks: Collection[asyncio.Future[Any]], envs: Collection[TrainEnv], step: int | None
) -> BaseException:
    """Returns what to raise. Raise it outside any `except`, which would chain the original to it.

    `step` is None for an evaluation, which has no counters.
    """
    players = [env.secrlenv for env in envs if env.secrlenv]
    closers = [player.close_episodes for player in players]
    is_cancelled = isinstance(error, asyncio.CancelledError)
    try:
        await drain(tasks, closers, CANCELLED_DRAIN_SECONDS if is_cancelled else DRAIN_SECONDS)
    except asyncio.CancelledError:
        await drain(tasks, closers, CANCELLED_DRAIN_SECONDS)
        raise
    left = {"episodes are still open": sum(player.open_episodes for player in players)}
    left["groups have not stopped"] = sum(not task.done() for task in tasks)
    remarks = [f"{count} {what}" for what, count in left.items() if count]
    if not isinstance(error, TerminalError):
        if remarks:
            logger.warning("Clean-up failed: %s.", " and ".join(remarks))
        return error
    counted = counters(envs) if step else {}
    text = str(error) + (f". Clean-up failed: {' and '.join(remarks)}" if remarks else "")
    figures = ", ".join(f"{name} {value:g}" for name, value in counted.items())
    return type(error)(text + (f" ({figures})" if figures else ""), step or 0, counted)
