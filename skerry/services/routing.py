"""Sending requests to the least loaded of a sampler's replicas."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from skerry.concurrency import cancel, gather
from skerry.episodes import Completion, Request
from skerry.errors import UserError, describe
from skerry.hosts.payloads import read_completion, to_json
from skerry.services.service import Contact, Replaced, Service

Replica = tuple[Service, Contact]

_MOST_TRIES = 30  # on replicas that answer pings, but no request


@dataclass(eq=False)
class _Job:
    prompt: tuple[int, ...]
    body: dict[str, Any]
    result: asyncio.Future[Any]


class Router:
    """Requests made together travel together, so a replica batches them as the local engine would.

    Those that a lost replica leaves unanswered go to another.
    """

    def __init__(
        self, available: Callable[[], Awaitable[Sequence[Replica]]], frozen: int | None = None
    ) -> None:
        self._available, self._frozen = available, frozen
        self._waiting: list[_Job] = []
        self._sent: dict[_Job, Service] = {}  # those in flight
        self._tasks: set[asyncio.Task[None]] = set()
        limits = httpx.Limits(max_connections=None)
        self._http = httpx.AsyncClient(timeout=None, limits=limits, trust_env=False, verify=False)

    async def generate(self, request: Request) -> Completion:
        return read_completion(await self._submit(request.prompt, {"request": request}))

    async def score(self, prompt: tuple[int, ...], completion: Sequence[int]) -> list[float]:
        return await self._submit(prompt, {"prompt": prompt, "completion": completion})

    async def aclose(self) -> None:
        await cancel(self._tasks)
        await self._http.aclose()

    def _submit(self, prompt: tuple[int, ...], body: dict[str, Any]) -> asyncio.Future[Any]:
        self._waiting.append(job := _Job(prompt, body, asyncio.get_running_loop().create_future()))
        if len(self._waiting) == 1:
            self._tasks.add(task := asyncio.create_task(self._send_batch()))
            task.add_done_callback(self._tasks.discard)
        return job.result

    async def _send_batch(self) -> None:
        arrived = 0
        try:
            while arrived != len(self._waiting):
                arrived = len(self._waiting)
                await asyncio.sleep(0)
        finally:
            jobs, self._waiting = self._waiting, []
        try:
            await self._route(jobs, tries=0)
        except Exception as error:
            for job in _unanswered(jobs):
                job.result.set_exception(error)

    async def _route(self, jobs: list[_Job], tries: int) -> None:
        """Jobs with one prompt stay together, as a replica computes it once."""
        replicas = await self._available()
        by_prompt: dict[tuple[int, ...], list[_Job]] = {}
        for job in jobs:
            by_prompt.setdefault(job.prompt, []).append(job)
        shares: dict[Replica, list[_Job]] = {}
        self._sent = {job: service for job, service in self._sent.items() if not job.result.done()}
        load = Counter(self._sent.values())
        for group in by_prompt.values():
            replica = min(replicas, key=lambda replica: load[replica[0]])
            shares.setdefault(replica, []).extend(group)
            load[replica[0]] += len(group)
            self._sent |= dict.fromkeys(group, replica[0])
        await gather(self._deliver(replica, share, tries) for replica, share in shares.items())

    async def _deliver(self, replica: Replica, jobs: list[_Job], tries: int) -> None:
        service, contact = replica
        stream = asyncio.create_task(self._stream(replica, jobs))
        try:
            while not stream.done() and _unanswered(jobs):
                await asyncio.wait([stream], timeout=0.5)
                service.require(contact)
            if _unanswered(jobs):
                stream.result()
                raise httpx.ReadError("the reply was cut short")
            return
        except Replaced:
            tries = 0
        except httpx.HTTPError as error:
            if (tries := tries + 1) > _MOST_TRIES:
                raise UserError(
                    f"the service {service.name} answers no request ({describe(error)})"
                ) from None
            await asyncio.sleep(1)
        finally:
            await cancel([stream])
        await self._route(_unanswered(jobs), tries)

    async def _stream(self, replica: Replica, jobs: list[_Job]) -> None:
        service, contact = replica
        content = to_json({"frozen": self._frozen, "jobs": [job.body for job in jobs]})
        async with self._http.stream(
            "POST", f"{contact.url}/sample", content=content, headers=service.headers
        ) as reply:
            async for line in reply.raise_for_status().aiter_lines():
                outcome = json.loads(line)
                if not (result := jobs[outcome["index"]].result).done():
                    try:
                        result.set_result(service.unpack(outcome))
                    except Exception as error:
                        result.set_exception(error)


def _unanswered(jobs: list[_Job]) -> list[_Job]:
    return [job for job in jobs if not job.result.done()]
