"""The protocol's five calls. No error that leaves here quotes the service."""

import asyncio
import random
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import httpx

from skerry.config.environments import SecRLEnvConfig
from skerry.envs.secrlenv.evidence import Evidence
from skerry.envs.secrlenv.signing import Key
from skerry.errors import UserError

_CONNECT_SECONDS = 20


class Outage(Exception):
    """A failure of the infrastructure, which says nothing about the model."""

    def __init__(self, message: str, was_sent: bool = True) -> None:
        super().__init__(message)
        self.was_sent = was_sent


class ServiceClient:
    def __init__(self, config: SecRLEnvConfig, key: Key, timeout_seconds: float) -> None:
        self.open: dict[str, Evidence] = {}  # every episode that the service may be holding
        self._config, self._seconds = config, timeout_seconds
        self._http = httpx.AsyncClient(
            base_url=config.url,
            headers={"Authorization": f"Bearer {key.token}"},
            timeout=httpx.Timeout(None, connect=timeout_seconds / 2),
            # A server may close an idle connection just as it is used again, which would look like an outage.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=urlsplit(config.url).hostname not in ("localhost", "127.0.0.1", "::1"),
        )

    async def wait_until_ready(self) -> None:
        deadline, status = time.monotonic() + _CONNECT_SECONDS, 0
        while True:
            with suppress(Outage):
                status, _ = await self._send("health", "/health", None)
            if status == 200:
                return
            if status in (401, 403):
                raise UserError(f"the secrlenv service at {self._config.url} has another key")
            if time.monotonic() > deadline or 0 < status < 500:
                raise UserError(f"no secrlenv service answers at {self._config.url}")
            await asyncio.sleep(0.25)

    async def create(self, evidence: Evidence, spent: set[int]) -> None:
        """`spent` is the ledger: the samples that have had their one further try after an outage."""
        body = {"episode": evidence.episode, "task": evidence.task, "assignment": evidence.assignment}
        sample, deadline = evidence.assignment["sample"], time.monotonic() + self._config.capacity_seconds
        pause = 0.25
        while True:
            # Before it is sent, since the service may act on a request whose answer never arrives.
            self.open[evidence.episode] = evidence
            try:
                status, answer = await self._send("create", "/episodes", body)
            except Outage as error:
                if not error.was_sent:
                    del self.open[evidence.episode]
                raise
            if status == 200:
                return
            reason = answer.get("reason") if isinstance(answer, dict) and status == 503 else None
            if status == 404 or reason in ("capacity", "infrastructure"):  # the service has made nothing
                del self.open[evidence.episode]
            if status == 404:
                raise UserError(f"the secrlenv service does not know the task of {evidence}")
            if reason == "capacity":
                if time.monotonic() >= deadline:
                    raise Outage(
                        f"found no capacity within capacity_seconds = {self._config.capacity_seconds:g}"
                    )
            elif status == 503 and sample not in spent:
                spent.add(sample)
                evidence.met_outage = True
            else:
                raise Outage(f"got HTTP {status} on create")
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(2 * pause, 8)

    async def call(self, evidence: Evidence, action: str, body: dict[str, Any]) -> Any:
        status, answer = await self._send(action, f"/episodes/{evidence.episode}/{action}", body)
        if status != 200:
            raise Outage(f"got HTTP {status} on {action}")
        return answer

    async def close(self, evidence: Evidence) -> None:
        """Closing twice is harmless, so it is tried until it is confirmed or its time is up."""
        pause = 0.1
        with suppress(TimeoutError):
            async with asyncio.timeout(self._config.close_seconds):
                while evidence.episode in self.open:
                    try:
                        await self.call(evidence, "close", {})
                        self.open.pop(evidence.episode, None)
                    except Outage:
                        await asyncio.sleep(pause := min(2 * pause, 4))
        evidence.is_closed = evidence.episode not in self.open

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _send(self, action: str, path: str, body: dict[str, Any] | None) -> tuple[int, Any]:
        try:
            async with asyncio.timeout(self._seconds):  # httpx would limit each read, not the whole
                reply = await (self._http.get(path) if body is None else self._http.post(path, json=body))
        except (httpx.HTTPError, TimeoutError) as error:
            was_sent = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            raise Outage(f"met a {type(error).__name__} on {action}", was_sent) from None
        try:
            return reply.status_code, reply.json()
        except (ValueError, RecursionError):
            return reply.status_code, None
