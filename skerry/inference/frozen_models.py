"""The two kinds of frozen model: one behind an endpoint, and one that the run itself loads."""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from skerry.concurrency import gather
from skerry.config.inference import FrozenConfig
from skerry.config.schema import RendererConfig
from skerry.episodes import Completion, Message, Messages, Request, Said, ScoringClient
from skerry.errors import Refused
from skerry.inference import wire
from skerry.inference.endpoint import Endpoint
from skerry.inference.frozen_host import FrozenHost
from skerry.model.renderer import Renderer
from skerry.model.source import ModelSource, find_model

_COMPARED_TOKENS = 256  # a request; the smallest contexts hold that many
_FINISHED = ("stop", "eos", "eos_token")  # OpenAI's word, and those of Together and watsonx
# The first character of what the common model families use to open and close a turn.
_CONTROL_TOKEN = re.compile(
    r"<(?=[|\uff5c][^\s<>]+>|\w+\|>|(?:/?s|bos|eos|(?:start|end)_of_\w+)>)"
    r"|\[(?=/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\])"
)


class FrozenModel(ScoringClient, Protocol):
    name: str

    async def connect(self) -> None: ...

    async def token_map_problem(self) -> str | None:
        """Why its ids cannot be taken for the policy's, if they cannot."""

    async def identity(self) -> object:
        """What tells it from any other model, for cache keys."""

    async def chat(self, messages: Messages, settings: Request) -> Said: ...

    async def aclose(self) -> None: ...


class RemoteModel:
    def __init__(self, role: str, url: str, config: FrozenConfig, policy: ModelSource) -> None:
        self._endpoint = Endpoint(f"the {role} {config.model!r}", url, config)
        self._config, self._policy = config, policy
        self.name = self._endpoint.name
        self._takes_ids = False

    async def connect(self) -> None:
        self._entry = await self._endpoint.wait_until_serving(
            self._config.model, self._config.connect_seconds
        )
        self._model = self._entry["id"]

    async def token_map_problem(self) -> str | None:
        tokenizer = self._policy.tokenizer
        ids = sorted(tokenizer.get_vocab().values())

        async def agrees(part: list[int]) -> bool:
            reply = await self._post("/detokenize", {"model": self._model, "tokens": part})
            return bool(reply["prompt"] == tokenizer.decode(part))

        parts = [ids[start : start + _COMPARED_TOKENS] for start in range(0, len(ids), _COMPARED_TOKENS)]
        try:
            self._takes_ids = await agrees(parts[0]) and all(await gather(map(agrees, parts[1:])))
        except (Refused, KeyError, TypeError):  # other servers lack the route, or answer in another form
            return "its token map cannot be compared with the policy's, as it lacks vLLM's /detokenize"
        return None if self._takes_ids else "its token map differs from the policy's"

    async def identity(self) -> object:
        """A server does not say which weights it has, so a short greedy reply stands in for them."""
        text = "Describe yourself."
        probe = Request(tuple(self._policy.tokenizer.encode(text)), 16, temperature=0, seed=0, logprobs=False)
        reply = await (
            self.generate(probe) if self._takes_ids else self.chat([{"role": "user", "content": text}], probe)
        )
        return [self.name, self._entry.get("root"), self._config.revision, repr(reply)]

    async def generate(self, request: Request) -> Completion:
        async def attempt() -> Completion:
            body = wire.completion_body(self._model, request, self._policy.stop_ids)
            return wire.read_completion(await self._endpoint.call("completions", body), request)

        return await self._endpoint.patiently(attempt)

    async def score(self, prompt: tuple[int, ...], completion: Sequence[int]) -> list[float]:
        return await self._endpoint.patiently(
            lambda: wire.score(self._endpoint, self._model, prompt, completion)
        )

    async def chat(self, messages: Messages, settings: Request) -> Said:
        body = {
            "model": self._model,
            "messages": list(map(_without_control_tokens, messages)),
            "max_tokens": settings.max_tokens,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "seed": settings.seed % 2**31,
        } | ({"top_k": settings.top_k} if settings.top_k else {})  # which not every API has

        async def attempt() -> Said:
            # A gateway's "error" may be about this very text, and then counts as a reply that was cut off.
            choice = wire.read_choice(await self._endpoint.call("chat/completions", body), passing=["abort"])
            return Said(choice["message"].get("content") or "", choice.get("finish_reason") not in _FINISHED)

        return await self._endpoint.patiently(attempt)

    async def aclose(self) -> None:
        await self._endpoint.aclose()

    async def _post(self, route: str, body: dict[str, object]) -> Any:
        return await self._endpoint.patiently(lambda: self._endpoint.call(route, body))


class HostedModel:
    """Its weights load on first use, after all that can be checked without them."""

    def __init__(self, role: str, config: FrozenConfig, policy: ModelSource, host: FrozenHost) -> None:
        self.name = f"the {role} {config.model!r}"
        self._config, self._policy_source, self._host = config, policy, host

    async def connect(self) -> None:
        self._source = await asyncio.to_thread(find_model, self._config.model, self._config.revision)
        self._renderer = Renderer(self._source, RendererConfig(), None)

    async def token_map_problem(self) -> str | None:
        same = self._source.tokenizer.get_vocab() == self._policy_source.tokenizer.get_vocab()
        return None if same else "its token map differs from the policy's"

    async def identity(self) -> object:
        return await self._host.fingerprint(self._source)

    async def generate(self, request: Request) -> Completion:
        return await (await self._engine(len(request.prompt) + request.max_tokens)).generate(request)

    async def score(self, prompt: tuple[int, ...], completion: Sequence[int]) -> list[float]:
        return await (await self._engine(len(prompt) + len(completion))).score(prompt, completion)

    async def chat(self, messages: Messages, settings: Request) -> Said:
        plain = "\n\n".join(message["content"] for message in messages)
        prompt = self._renderer.encode(messages if self._source.tokenizer.chat_template else plain)
        completion = await self.generate(replace(settings, prompt=prompt, logprobs=False))
        return Said(self._renderer.decode(completion), completion.truncated)

    async def aclose(self) -> None:
        """The weights belong to the host."""

    async def _engine(self, length: int) -> ScoringClient:
        if length > (self._source.context_length or length):
            raise Refused(f"{self.name} has a context of {self._source.context_length}, not {length}", 400)
        return await self._host.frozen(self._source)


def _without_control_tokens(message: Message) -> Message:
    """A server tokenises a message together with its template, so a spelt-out token would end the turn.

    A zero-width space breaks the spelling and leaves the text as it reads.
    """
    if not isinstance(content := message.get("content"), str):
        return message
    return message | {"content": _CONTROL_TOKEN.sub("\\g<0>\N{ZERO WIDTH SPACE}", content)}
