"""A service's HTTP routes. Every one of them needs the run's token."""

import asyncio
import hmac
import json
import logging
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Protocol

from aiohttp import web
from safetensors import SafetensorError

from skerry.concurrency import gather
from skerry.errors import Interrupted, OutOfStep, UserError, describe, is_out_of_memory
from skerry.hosts.payloads import to_json
from skerry.services.access import authorization

logger = logging.getLogger(__name__)

_POLL_SECONDS = 2
_REMEMBERED_CALLS = 64


class Duties(Protocol):
    facts: dict[str, Any]

    async def call(self, method: str, arguments: dict[str, Any]) -> Any: ...

    def sample(self, frozen: int | None, job: dict[str, Any]) -> Awaitable[Any]: ...


class Door:
    """It answers `health` from the start, and the rest once it has been given its duties."""

    def __init__(self, audience: str) -> None:
        self.duties: Duties | None = None
        self.closing: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.called_at: float | None = None
        self._authorization = authorization(audience).encode()
        self._calls: dict[str, asyncio.Task[dict[str, Any]]] = {}

    @asynccontextmanager
    async def open(self, listener: socket.socket) -> AsyncIterator[None]:
        app = web.Application(middlewares=[self._guard], client_max_size=2**40)
        routes = {"health": self._health, "stop": self._stop, "call/{id}": self._call, "sample": self._sample}
        app.add_routes(web.post(f"/{name}", handler) for name, handler in routes.items())
        app.router.add_get("/call/{id}", self._result)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.2)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield
        finally:
            await runner.cleanup()

    def close(self, error: BaseException | None = None) -> None:
        if not self.closing.done():
            self.closing.set_exception(error) if error else self.closing.set_result(None)

    def close_on_error(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            self.close(task.exception())

    @web.middleware
    async def _guard(self, request: web.Request, handler: Callable[..., Awaitable[Any]]) -> Any:
        offered = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(offered, self._authorization):
            raise web.HTTPUnauthorized
        self.called_at = time.monotonic()
        return await handler(request)

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"facts": self.duties.facts if self.duties else None})

    async def _stop(self, _: web.Request) -> web.Response:
        self.close()
        return web.json_response({})

    async def _call(self, request: web.Request) -> web.Response:
        """A call is made once, however often it is sent."""
        content, duties = await request.read(), self._require_duties()

        async def make() -> Any:
            return await duties.call(**json.loads(content))

        if request.match_info["id"] not in self._calls:
            self._calls[request.match_info["id"]] = asyncio.create_task(self._outcome(make()))
            for old in [key for key, call in self._calls.items() if call.done()][:-_REMEMBERED_CALLS]:
                del self._calls[old]
        return await self._result(request)

    async def _result(self, request: web.Request) -> web.Response:
        """A long call is asked after until it has ended."""
        if request.match_info["id"] not in self._calls:
            raise web.HTTPNotFound
        done, _ = await asyncio.wait([self._calls[request.match_info["id"]]], timeout=_POLL_SECONDS)
        return web.Response(text=to_json(done.pop().result() if done else {"pending": True}))

    async def _sample(self, request: web.Request) -> web.StreamResponse:
        """A line for each job as it ends, so that its rewards run beside the others' sampling."""
        body, duties = json.loads(await request.read()), self._require_duties()
        response = web.StreamResponse()
        await response.prepare(request)

        async def answer(index: int, job: dict[str, Any]) -> None:
            outcome = await self._outcome(duties.sample(body["frozen"], job))
            await response.write(f"{to_json(outcome | {'index': index})}\n".encode())

        await gather(answer(index, job) for index, job in enumerate(body["jobs"]))
        return response

    def _require_duties(self) -> Duties:
        if self.duties is None:
            raise web.HTTPServiceUnavailable
        return self.duties

    async def _outcome(self, work: Awaitable[Any]) -> dict[str, Any]:
        try:
            return {"result": await work}
        except OutOfStep as error:
            self.close(error)
            return {"pending": True}  # the driver learns the cause from how this process ends
        except (UserError, Interrupted) as error:
            return {"error": str(error), "kind": "user", "status": getattr(error, "status", None)}
        except (OSError, SafetensorError) as error:
            return {"error": describe(error), "kind": "storage"}
        except Exception as error:
            if is_out_of_memory(error):
                return {
                    "error": "out of memory; `skerry check` estimates what this config needs",
                    "kind": "user",
                }
            logger.exception("A call failed.")
            return {"error": describe(error), "kind": "fault"}
