"""The one thread that runs torch."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


class Compute:
    """One thread means one OpenMP pool, where two would fight for the cores.

    Whoever holds `turn` has the thread for several calls. So weights do not change in the middle of a
    batch, and the requests that one model's batch gives rise to form one batch of the next.
    """

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="skerry-compute")

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def close(self) -> None:
        self._thread.shutdown()
