"""The event loop that episodes run on."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from skerry.concurrency import cancel
from skerry.errors import UserError, is_out_of_memory
from skerry.inference.compute import Compute

T = TypeVar("T")


class Runtime:
    """The loop turns while its owner waits, whatever it waits for.

    Signals and Prefect's timeouts raise in the main thread only, so they cannot break off an update or a
    save on the compute thread.
    """

    def __init__(self) -> None:
        self.compute = Compute()
        self._loop = asyncio.new_event_loop()

    def wait(self, awaitable: Awaitable[T]) -> T:
        future = asyncio.ensure_future(awaitable, loop=self._loop)
        try:
            with _signals_held(lambda: self._loop.call_soon_threadsafe(future.cancel)):
                return self._loop.run_until_complete(future)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise UserError("out of memory; `skerry check` estimates what this config needs") from error
            raise
        finally:
            future.cancel()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Wait for a call on the compute thread."""
        return self.wait(self.compute.run(function, *arguments))

    def cancel_episodes(self) -> None:
        self.wait(cancel(asyncio.all_tasks(self._loop)))

    def close(self) -> None:
        self.cancel_episodes()
        self.compute.close()
        self._loop.close()


@contextmanager
def _signals_held(on_signal: Callable[[], object]) -> Iterator[None]:
    """Deliver SIGINT or SIGTERM on leaving, since asyncio can swallow what a handler raises inside it.

    A second signal is delivered at once.
    """
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    received: list[int] = []

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def hold(number: int, _: object) -> None:
        received.append(number)
        restore()
        on_signal()

    for number in handlers:
        signal.signal(number, hold)
    try:
        yield
    finally:
        restore()
        if received:
            signal.raise_signal(received[0])
