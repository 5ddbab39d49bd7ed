"""Where reward functions run: in processes that can be killed, or in this one for a debugger."""

import asyncio
import copy
import inspect
import sys
from collections.abc import Sequence
from typing import Any, Protocol

from skerry.errors import UserError
from skerry.rewards.calling import Reply, RewardFunction, Signature, with_scores
from skerry.rewards.channel import IMPORT_SECONDS, DriverEnd, start_worker
from skerry.user_code import source_hash


class Pool(Protocol):
    async def start(self) -> dict[str, Signature]: ...

    async def call(self, reference: str, keywords: dict[str, Any], count: int, timeout: float) -> Reply: ...

    def close(self) -> None: ...


class InProcess:
    def __init__(self, references: Sequence[str]) -> None:
        self._functions = {reference: RewardFunction(reference) for reference in references}

    async def start(self) -> dict[str, Signature]:
        return {reference: function.signature for reference, function in self._functions.items()}

    async def call(self, reference: str, keywords: dict[str, Any], count: int, timeout: float) -> Reply:
        function, reply = self._functions[reference], Reply()
        try:
            result = function.start(copy.deepcopy(keywords), reply)
            return with_scores(reply, await result if inspect.isawaitable(result) else result, count)
        except Exception as error:
            return function.failure(error)

    def close(self) -> None:
        self._functions.clear()


class _Worker:
    def __init__(self) -> None:
        self.child, connection = start_worker("skerry.rewards.worker")
        self._end = DriverEnd(connection)

    async def ask(self, message: Any, timeout: float) -> Any:
        """The answer. A worker that does not give it, for whatever reason, is killed."""
        try:
            async with asyncio.timeout(timeout):
                return await self._end.ask(message)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.child.stop()
        self._end.socket.close()


class WorkerPool:
    """Starts workers as calls need them, up to `size`, and replaces those that it has to kill."""

    def __init__(self, references: Sequence[str], size: int) -> None:
        self._references = list(references)
        self._hashes = self._hash_sources()
        self._slots = asyncio.Semaphore(size)
        self._idle: list[_Worker] = []
        self._signatures: dict[str, Signature] = {}

    async def start(self) -> dict[str, Signature]:
        self._idle.append(await self._spawn())
        return self._signatures

    async def call(self, reference: str, keywords: dict[str, Any], count: int, timeout: float) -> Reply:
        async with self._slots:
            while self._idle and self._idle[-1].child.process.poll() is not None:
                self._idle.pop().close()
            worker = self._idle.pop() if self._idle else await self._spawn()
            try:
                reply: Reply = await worker.ask((reference, keywords, count), timeout)
            except TimeoutError:
                return Reply(error=f"did not finish within timeout_seconds = {timeout:g}")
            except ConnectionError:
                return Reply(error=f"crashed its worker (exit code {worker.child.process.returncode})")
            self._idle.append(worker)
            return reply

    def close(self) -> None:
        """Busy workers die when their calls are cancelled."""
        while self._idle:
            self._idle.pop().close()

    def _hash_sources(self) -> list[str]:
        return [source_hash(reference) for reference in self._references if ":" in reference]

    async def _spawn(self) -> _Worker:
        names = ", ".join(self._references)
        if self._hash_sources() != self._hashes:
            raise UserError(f"the source of {names} changed during the run, and a new worker would load it")
        worker = _Worker()
        try:
            answer = await worker.ask((sys.path, self._references), IMPORT_SECONDS)
        except (TimeoutError, ConnectionError):
            raise UserError(f"importing {names} hung or crashed the reward worker") from None
        if isinstance(answer, str):
            worker.close()
            raise UserError(answer)
        self._signatures = answer
        return worker
