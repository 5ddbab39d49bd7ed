"""Frozen clients: teachers, sampling sources and judges."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, astuple, replace
from typing import Any, Literal

from skerry.config.inference import FrozenConfig
from skerry.episodes import Completion, Messages, Request, Said
from skerry.errors import UserError, describe
from skerry.hashing import digest
from skerry.home import home_folder
from skerry.inference.frozen_host import FrozenHost
from skerry.inference.frozen_models import FrozenModel, HostedModel, RemoteModel
from skerry.model.source import ModelSource
from skerry.storage.location import Location

logger = logging.getLogger(__name__)

Role = Literal["teacher", "source", "judge"]

_UNKNOWN_TOKEN_LOGPROB = -30.0


async def connect_frozen_client(
    role: Role, config: FrozenConfig, policy: ModelSource, host: FrozenHost
) -> "FrozenClient":
    """Wait until the model is ready and check that it can play its role. A failure leaves nothing open."""
    model: FrozenModel = (
        RemoteModel(role, config.base_url, config, policy)
        if config.base_url
        else HostedModel(role, config, policy, host)
    )
    try:
        await model.connect()
        problem = "not needed" if role == "judge" else await model.token_map_problem()
        if problem and role == "teacher":
            raise UserError(f"{model.name} cannot score the policy's tokens: {problem}")
    except BaseException:
        await model.aclose()
        raise
    return FrozenClient(model, policy, shares_tokens=not problem, cached=config.cache and role == "source")


class FrozenClient:
    """A frozen model, seen through the policy's token map. It is never asked for its samples' logprobs."""

    def __init__(self, model: FrozenModel, policy: ModelSource, shares_tokens: bool, cached: bool) -> None:
        self.shares_tokens = shares_tokens
        self._model, self._cached = model, cached
        # Two models may pad their output layers differently, so ids from here on mean nothing to the other.
        self._vocabulary = policy.known_ids
        self._identity: object = None
        self._identifying = asyncio.Lock()

    async def generate(self, request: Request) -> Completion:
        request = replace(request, logprobs=False)
        found = await self._remembered(astuple(request), lambda: self._model.generate(request))
        ids = [token for token in found["ids"] if token < self._vocabulary]
        return Completion(ids, [], found["truncated"])

    async def chat(self, messages: Messages, settings: Request) -> Said:
        key = [messages, astuple(replace(settings, prompt=()))]
        return Said(**await self._remembered(key, lambda: self._model.chat(messages, settings)))

    async def score(self, prompt: tuple[int, ...], completion: Sequence[int]) -> list[float]:
        known = [token if token < self._vocabulary else 0 for token in completion]
        pairs = zip(completion, await self._model.score(prompt, known), strict=True)
        return [logprob if token < self._vocabulary else _UNKNOWN_TOKEN_LOGPROB for token, logprob in pairs]

    async def aclose(self) -> None:
        await self._model.aclose()

    async def _remembered(self, key: object, sample: Callable[[], Awaitable[Any]]) -> dict[str, Any]:
        if not self._cached:
            return asdict(await sample())
        async with self._identifying:
            self._identity = self._identity or await self._model.identity()
        name = digest("frozen sample", [self._identity, key])
        file = Location(home_folder() / "cache" / "frozen" / name[:2] / name)
        try:
            return json.loads(file.read_bytes())
        except (OSError, ValueError):
            found = asdict(await sample())
        try:
            file.write_bytes(json.dumps(found).encode(), durable=False)
        except OSError as error:
            if self._cached:
                logger.warning("Samples of %s are no longer cached (%s).", self._model.name, describe(error))
            self._cached = False
        return found
