"""The policy behind OpenAI's chat API, which is how verifiers' harnesses reach a model."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

from skerry.envs.interface import storable
from skerry.envs.play import Stage
from skerry.envs.trace import Trace
from skerry.episodes import Message, Messages
from skerry.errors import UserError

Answerer = Callable[[dict[str, Any]], Awaitable[Message | None]]


class ChatSession:
    """One agent's calls. Each holds the whole conversation as text, of which only the new part is read."""

    def __init__(self, stage: Stage, index: int, agent: str) -> None:
        self.trace = Trace(stage.renderer, index, agent)
        self.is_full = False
        self._stage, self._settings = stage, stage.settings[index]
        self._known: list[Any] = []
        self._turn = asyncio.Lock()

    async def answer(self, body: dict[str, Any]) -> Message | None:
        messages, tools = list(map(_plain, storable(body["messages"]))), storable(body.get("tools") or [])
        async with self._turn:
            heard = [tools, *map(_gist, messages)]
            if self._known and heard[: len(self._known)] == self._known:
                self.trace.hear(messages[len(self._known) - 1 :])
            else:
                self.trace.restart(self._stage.renderer.for_turns(tools), messages)
            self._known = []  # so that after a call that breaks off, the next starts afresh
            message = await self.trace.speak(self._stage.client, self._settings, self._stage.context)
            self._known = [*heard, _gist(message)] if message else []
            self.is_full = message is None
            return message


class ChatServer:
    """On loopback. A call is answered only under the random id of a trace that is being played."""

    def __init__(self) -> None:
        self.answerers: dict[str, Answerer] = {}
        self._runner: Any = None

    async def start(self) -> str:
        from aiohttp import web

        application = web.Application(client_max_size=2**27)
        application.router.add_post("/v1/chat/completions", self._respond)
        self._runner = web.AppRunner(
            application, access_log=None, handler_cancellation=True, shutdown_timeout=1
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def aclose(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    async def _respond(self, request: Any) -> Any:
        from aiohttp import web

        if not (answer := self.answerers.get(request.headers.get("X-Session-ID", ""))):
            raise web.HTTPForbidden
        body = await request.json()
        message, finish_reason = _on_the_wire(await answer(body))
        reply = {"id": f"chatcmpl-{secrets.token_hex(8)}", "created": int(time.time()), "model": "policy"}
        choice = {"index": 0, "finish_reason": finish_reason}
        if not body.get("stream"):
            return web.json_response(
                reply | {"object": "chat.completion", "choices": [choice | {"message": message}]}
            )
        chunk = reply | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
        return web.Response(
            text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream"
        )


def _on_the_wire(message: Message | None) -> tuple[Message, str]:
    """A full context is an empty answer and not an error, so that the episode ends and is scored."""
    if message is None:
        return {"role": "assistant", "content": ""}, "length"
    calls = [
        {
            "index": index,
            "id": f"call_{secrets.token_hex(8)}",
            "type": "function",
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])},
        }
        for index, call in enumerate(message.get("tool_calls", ()))
    ]
    reason = "tool_calls" if calls else "length" if message.get("truncated") else "stop"
    return {"role": "assistant", "content": message["content"]} | (
        {"tool_calls": calls} if calls else {}
    ), reason


def _plain(message: Message) -> Message:
    content = message.get("content") or ""
    if isinstance(content, list):
        if any(part.get("type") != "text" for part in content):
            raise UserError("a verifiers environment sent an image or another part that is not text")
        content = "\n".join(part["text"] for part in content)
    plain = {"role": "system" if message["role"] == "developer" else message["role"], "content": content}
    calls: Messages = []
    for call in message.get("tool_calls") or ():
        function = call["function"]
        calls.append(
            {
                "type": "function",
                "function": function | {"arguments": json.loads(function["arguments"] or "{}")},
            }
        )
    return plain | {
        key: value for key, value in [("name", message.get("name")), ("tool_calls", calls)] if value
    }


def _gist(message: Message) -> tuple[str, str, Any]:
    return message["role"], message["content"].strip(), message.get("tool_calls")
