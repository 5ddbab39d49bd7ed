"""Playing episodes at a SecRLEnv service, and keeping count of those that cannot be trained."""

import asyncio
import logging
import secrets
from collections import defaultdict
from typing import Any
from uuid import uuid4

from skerry.concurrency import gather
from skerry.config.env import EnvConfig
from skerry.config.environments import SecRLEnvConfig
from skerry.data.columns import column_key
from skerry.envs.interface import Answer, storable
from skerry.envs.play import Play, Player, Stage
from skerry.envs.secrlenv.client import Outage, ServiceClient
from skerry.envs.secrlenv.evidence import Evidence, open_ledger, seal_ledger
from skerry.envs.secrlenv.signing import Key, read_key
from skerry.envs.terminal import CANCELLED_DRAIN_SECONDS, TerminalError, drain
from skerry.envs.tools import Tool, complaints, no_such_tool, tool_reply
from skerry.episodes import ENVIRONMENT, Draw, Episode, Group, Message, as_messages, split_reasoning
from skerry.model.tool_formats import Call

logger = logging.getLogger(__name__)

_COUNTERS = ("replacement_attempts", "nontrainable_groups", "infrastructure_groups", "failed_groups")


def _execute(command: str) -> dict[str, str]:
    """Run a command in the task's sandbox and return its output."""
    return {"command": command}


def _submit(answer: str) -> dict[str, str]:
    """Hand in your final answer. This ends the task."""
    return {"answer": answer}


_BODIES = {"execute": _execute, "submit": _submit}
_TOOLS = {name: Tool(name, body) for name, body in _BODIES.items()}


class SecRLEnvPlayer(Player):
    tools = [tool.schema for tool in _TOOLS.values()]

    def __init__(self, config: EnvConfig, service: SecRLEnvConfig) -> None:
        super().__init__(config)
        self.run: dict[str, Any] = {"run": uuid4().hex, "attempt": 0}  # until a run says which it is
        self._service = service
        self._client: ServiceClient | None = None
        # Nobody else reads a ledger, so its key is one that not even the service has.
        self._ledger_key = Key(secrets.token_bytes(32))
        self._spent: dict[tuple[str, Draw], set[int]] = {}
        self._drained: set[str] = set()
        self._counted: defaultdict[str, set[tuple[int, int]]] = defaultdict(set)

    @property
    def open_episodes(self) -> int:
        return len(self._client.open) if self._client else 0

    async def start(self) -> None:
        self._key = read_key(self._service.key_env, self._service.key_file)
        self._client = ServiceClient(self._service, self._key, self.config.timeout_seconds)
        await self._client.wait_until_ready()

    async def close_episodes(self) -> None:
        """An episode that is cancelled leaves its closing to this, which its caller holds to a time limit."""
        if self._client:
            self._drained |= self._client.open.keys()
            await gather(map(self._client.close, list(self._client.open.values())))

    async def aclose(self) -> None:
        if self._client:
            if self._client.open.keys() - self._drained:  # the others have had their time limit
                await drain([], [self.close_episodes], CANCELLED_DRAIN_SECONDS)
            if self.open_episodes:
                logger.warning("%d episodes are still open at %s.", self.open_episodes, self._service.url)
            await self._client.aclose()
            self._client = None

    def begin_step(self) -> None:
        self._counted.clear()

    def counters(self) -> dict[str, float]:
        return {f"secrlenv/{name}": len(self._counted[name]) for name in _COUNTERS}

    def count_untrainable(self, draw: Draw) -> None:
        self._count(draw, "nontrainable_groups")

    async def play(self, stage: Stage) -> Group:
        draw, place = stage.draw, self._place(stage)
        if draw.retry:
            self._count(draw, "replacement_attempts")
        try:
            self._spent[stage.split, draw] = spent = open_ledger(self._ledger_key, place, draw.ledger)
            group = await super().play(stage)
        except TerminalError:
            self.count_untrainable(draw)
            raise
        finally:
            self._spent.pop((stage.split, draw), None)
        group.ledger = seal_ledger(self._ledger_key, place, spent)
        return group

    async def play_one(self, stage: Stage, index: int) -> list[Episode]:
        client, play = self._client, Play(stage, index)
        assert client is not None
        task = str(stage.task.columns[column_key(self._service.task_column)])
        evidence = Evidence(self._key, uuid4().hex, task, self._place(stage) | {"sample": index})
        try:
            await client.create(evidence, self._spent[stage.split, stage.draw])
            await self._converse(play, _World(client, evidence), stage)
            evidence.signed = await client.call(evidence, "evaluate", {"status": play.ending})
            evidence.status = play.ending
            evidence.reward()  # forged evidence stops the step now, not when its last episode has ended
        except Outage as error:
            play.fail(str(error))
        except OSError as error:  # the sampler's, after which a retry of the task would play the group anew
            play.fail(f"met a {type(error).__name__} on sampling")
        finally:
            if play.ending == "failed":
                self._count(stage.draw, "failed_groups", "nontrainable_groups", "infrastructure_groups")
            if evidence.met_outage:
                self._count(stage.draw, "infrastructure_groups")
        await client.close(evidence)
        (episode,) = play.episodes()
        episode.evidence = evidence
        if play.ending != "failed":
            episode.scores[ENVIRONMENT] = evidence.reward()
        return [episode]

    async def _converse(self, play: Play, world: "_World", stage: Stage) -> None:
        opening = as_messages(stage.task.prompt)
        try:
            async with asyncio.timeout(self._service.episode_seconds) as limit:
                await play.run(world, Answer({"": opening}), self.config.max_turns)
        except TimeoutError:
            if not limit.expired():
                raise
            play.ending = "timeout"
        if world.was_cut_off:
            play.ending = "max_tokens"

    def _place(self, stage: Stage) -> dict[str, Any]:
        draw = stage.draw
        return self.run | {
            "step": stage.step,
            "split": stage.split,
            "env": draw.env,
            "draw": draw.number,
            "retry": draw.retry,
        }

    def _count(self, draw: Draw, *counters: str) -> None:
        for name in counters:
            self._counted[name].add((draw.number, draw.retry))


class _World:
    """Turns the model's calls into the service's. Nothing that it returns is read as a reward."""

    def __init__(self, client: ServiceClient, evidence: Evidence) -> None:
        self.was_cut_off = self._has_submitted = False
        self._client, self._evidence = client, evidence

    async def step(self, messages: dict[str, Message]) -> Answer:
        message = messages[""]
        calls = [call["function"] for call in message.get("tool_calls", ())]
        replies = complaints(message)
        if not (calls or replies):
            answer = split_reasoning(message["content"])[1].strip()
            await self._answer({"name": "submit", "arguments": {"answer": answer}})
        replies = [await self._answer(call) for call in calls if not self._has_submitted] + replies
        self.was_cut_off = bool(message.get("truncated"))
        return Answer({"": replies}, done=self._has_submitted or self.was_cut_off)

    async def _answer(self, call: Call) -> Message:
        name = call["name"]
        if name not in _TOOLS:
            return no_such_tool(name, list(_TOOLS))
        try:
            body = _TOOLS[name].call(_BODIES[name], call["arguments"])
        except TypeError as error:
            return tool_reply(name, f"Error: {error}")
        answer = await self._client.call(self._evidence, name, body)
        if name == "submit":
            self._has_submitted = True
            return tool_reply(name, "Submitted.")
        if not (isinstance(answer, dict) and isinstance(answer.get("output"), str)):
            raise Outage("got no output on execute")
        return tool_reply(name, storable(answer["output"]))
