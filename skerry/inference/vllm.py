"""The vLLM engine: routes requests to stock vLLM servers, keeps their weights current, and revives them."""

import asyncio
import logging
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

import torch

from skerry.concurrency import gather
from skerry.config.inference import VllmConfig
from skerry.episodes import Completion, Request
from skerry.errors import Refused, UserError
from skerry.inference.endpoint import Endpoint, Unavailable
from skerry.inference.engine import WeightWriter, probe_sample
from skerry.inference.vllm_process import Serving, VllmProcess
from skerry.inference.vllm_server import Published, VllmServer

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TRIES = 3


class VllmEngine:
    """Until the first publish it serves the model as it was loaded."""

    def __init__(self, config: VllmConfig, serving: Serving, folder: Path, log: Path) -> None:
        self._serving, self._folder = serving, folder
        self._name = f"skerry-{uuid4().hex[:8]}"
        if config.urls:
            self._servers = [
                VllmServer(Endpoint("vLLM", url, config), serving, self._name, None) for url in config.urls
            ]
        else:
            process = VllmProcess(config, serving, log)
            self._servers = [VllmServer(process.endpoint, serving, self._name, process)]
        self._probe = probe_sample(serving.model)
        self._published: Published | None = None
        self._is_asleep = False
        self._slots = asyncio.Semaphore(config.max_concurrent)
        self._door = asyncio.Lock()  # requests pass through it; an update holds it
        self._drained = asyncio.Condition()

    async def start(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        await gather(server.revive() for server in self._servers)
        await gather(server.endpoint.patiently(server.require_processed_logprobs) for server in self._servers)

    async def generate(self, request: Request) -> Completion:
        return await self._route(lambda server, published: server.generate(request, published))

    async def score(self, prompt: tuple[int, ...], completion: Sequence[int]) -> list[float]:
        return await self._route(lambda server, _: server.score(prompt, list(completion)))

    async def publish(self, version: int, write: WeightWriter) -> None:
        published = previous = self._published
        if published is None or published.version != version:
            folder = self._folder / f"{version:06d}"
            published = Published(
                version, f"{self._name}-{version}", folder, self._probe, await write(folder, self._probe)
            )
        elif not self._is_asleep:
            return
        async with self._alone():
            # It may wake with the weights that it started with, so they are loaded in any case.
            if self._is_asleep:
                torch.cuda.empty_cache()
                await self._control_all("/wake_up")
                self._is_asleep = False
            await gather(self._load(server, published) for server in self._servers)
            self._published = published
        if previous and previous is not published:
            shutil.rmtree(previous.folder, ignore_errors=True)

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        if self._serving.sleeps and not self._is_asleep:
            async with self._alone():
                await self._control_all("/sleep?level=1")
                self._is_asleep = True
        yield

    async def aclose(self) -> None:
        await gather(server.aclose() for server in self._servers)
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _route(self, call: Callable[[VllmServer, Published | None], Awaitable[T]]) -> T:
        async with self._slots:
            for attempt in range(1, _TRIES + 1):
                async with self._door:
                    server = min(self._servers, key=lambda server: server.in_flight)
                    server.in_flight += 1
                published, revivals = self._published, server.revivals
                try:
                    return await call(server, published)
                except (Unavailable, Refused) as error:
                    if isinstance(error, Refused) and error.status != 404:  # a restart forgets the adapter
                        raise
                    problem = str(error)
                finally:
                    server.in_flight -= 1
                    async with self._drained:
                        self._drained.notify_all()
                async with self._alone():
                    if attempt < _TRIES and server.revivals == revivals:
                        await self._load(server, self._published or published, problem)
        raise UserError(f"{server.endpoint.name} failed {_TRIES} times on one request ({problem})")

    async def _load(
        self, server: VllmServer, published: Published | None, problem: str | None = None
    ) -> None:
        for _ in range(_TRIES):
            if problem:
                logger.warning("%s failed (%s). It is being brought back.", server.endpoint.name, problem)
                await server.revive()
            try:
                return await server.load(published) if published else None
            except Unavailable as error:
                problem = str(error)
        raise UserError(f"{server.endpoint.name} failed {_TRIES} times to take new weights ({problem})")

    async def _control_all(self, route: str) -> None:
        for server in self._servers:
            with suppress(Unavailable):  # the next load revives it
                await server.control(route)

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        """Hold new requests back and let the others finish, so that each sees one version of the weights."""
        async with self._door:
            async with self._drained:
                await self._drained.wait_for(lambda: not any(server.in_flight for server in self._servers))
            yield
