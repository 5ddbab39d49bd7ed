"""The errors after which a step must not go on, and winding its episodes up before one is raised."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from skerry.errors import UserError

DRAIN_SECONDS = 240
CANCELLED_DRAIN_SECONDS = 20


class TerminalError(UserError):
    """Never retried and never scored. Its text holds nothing that a service or a model wrote."""

    def __init__(self, message: str, step: int = 0, counters: dict[str, float] | None = None) -> None:
        super().__init__(message)
        self.step, self.counters = step, counters or {}


class RetriesUsedUp(TerminalError):
    pass


class UntrustedOutcome(TerminalError):
    pass


class CleanupFailed(TerminalError):
    pass


async def drain(
    tasks: Collection[asyncio.Future[Any]], closers: Sequence[Callable[[], Awaitable[None]]], seconds: float
) -> None:
    """Stop the tasks, which aborts their generation, and then close their episodes."""
    for task in tasks:
        task.cancel()
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            if tasks:  # for half of the time at most, so that one which will not end leaves no episode open
                await asyncio.wait(tasks, timeout=seconds / 2)
            await asyncio.gather(*(close() for close in closers))
