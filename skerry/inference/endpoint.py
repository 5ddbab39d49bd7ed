"""Calling an OpenAI-compatible server, with errors that name it and never hold its key."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx

from skerry.config.inference import EndpointSettings
from skerry.errors import Refused, UserError, describe

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Unavailable(Exception):
    """A failure that may pass: no connection, no answer, a 408, a 429 or a 5xx."""


class Endpoint:
    def __init__(self, name: str, url: str, settings: EndpointSettings, socket: str | None = None) -> None:
        self.name = name if socket else f"{name} at {url}"
        self.settings = settings
        self._api = url if urlsplit(url).path else f"{url}/v1"
        self._key = os.environ.get(settings.api_key_env or "", "").strip()
        if settings.api_key_env and not self._key:
            raise UserError(f"{self.name} takes its key from {settings.api_key_env}, which is not set")
        if not (self._key.isascii() and self._key.isprintable()):  # httpx's error would quote it
            raise UserError(f"the key in {settings.api_key_env} has a character that no HTTP header can hold")
        self._slots = asyncio.Semaphore(settings.max_concurrent)
        # Servers close idle connections after 5 s, and a request that meets the closing would fail.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2)
        self._http = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(settings.timeout_seconds, connect=10),
            limits=limits,
            transport=httpx.AsyncHTTPTransport(uds=socket, limits=limits) if socket else None,
            trust_env=urlsplit(url).hostname not in ("localhost", "127.0.0.1", "::1"),
        )

    async def call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """One GET, or POST of `body`. A route is under the API's prefix unless it starts with a slash."""
        url = self._api.removesuffix("/v1") + route if route.startswith("/") else f"{self._api}/{route}"
        try:
            async with self._slots:
                reply = await (
                    self._http.get(url, timeout=10) if body is None else self._http.post(url, json=body)
                )
        except httpx.TransportError as error:
            raise Unavailable(self._hide_key(describe(error))) from None
        status = reply.status_code
        if reply.is_success:
            answer = reply.json() if "json" in reply.headers.get("content-type", "") else None
            match answer:
                case {"error": {"code": int(code)}} if code >= 400:  # a gateway's, under a 200
                    status = code
                case _:
                    return answer
        problem = f"HTTP {status} from {route}: {' '.join(self._hide_key(reply.text).split())[:300]}"
        if status in (408, 429) or status >= 500:
            raise Unavailable(problem)
        if status in (401, 403):
            variable = self.settings.api_key_env
            advice = f"refuses the key in {variable}" if variable else "wants a key; set api_key_env"
            raise Refused(f"{self.name} {advice} (HTTP {status})", status)
        raise Refused(f"{self.name} answered {problem}", status)

    async def patiently(self, attempt: Callable[[], Awaitable[T]], seconds: float | None = None) -> T:
        """Try again while the server is unavailable, by default for `outage_seconds`."""
        seconds = self.settings.outage_seconds if seconds is None else seconds
        deadline, pause = None, 0.25
        while True:
            try:
                return await attempt()
            except Unavailable as error:
                deadline = deadline or time.monotonic() + seconds
                if time.monotonic() >= deadline:
                    raise UserError(f"{self.name} has been down for {seconds:g} s ({error})") from None
                if pause == 4:
                    logger.warning("Waiting for %s (%s)", self.name, error)
                await asyncio.sleep(min(pause, deadline - time.monotonic()))
                pause = min(2 * pause, 8)

    async def wait_until_serving(self, model: str, seconds: float) -> dict[str, Any]:
        """The readiness check: the server's entry for `model`, by its name or the place it came from."""
        listing = await self.patiently(lambda: self.call("models"), seconds)
        entries = listing.get("data") if isinstance(listing, dict) else None
        if not isinstance(entries, list):
            raise UserError(f"{self.name} is not an OpenAI-compatible API: it lists no models")
        for entry in [e for key in ("id", "root") for e in entries if e.get(key) == model]:
            return entry
        served = ", ".join(repr(entry.get("id")) for entry in entries[:10]) or "nothing"
        raise UserError(f"{self.name} serves {served}, not {model!r}")

    async def aclose(self) -> None:
        await self._http.aclose()

    def _hide_key(self, text: str) -> str:
        return text.replace(self._key, "***") if self._key else text
