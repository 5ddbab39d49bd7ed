"""Taking turns between the model and an environment."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import fsum
from typing import Literal, Protocol

from skerry.concurrency import gather
from skerry.config.env import EnvConfig
from skerry.envs.interface import Answer
from skerry.envs.trace import Trace
from skerry.episodes import ENVIRONMENT, Client, Draw, Ending, Episode, Group, Message, Request, Task
from skerry.errors import UserError
from skerry.model.renderer import Renderer
from skerry.model.tool_formats import Schema

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """What the episodes of one group are played with."""

    draw: Draw
    task: Task
    split: Literal["train", "eval"]
    step: int
    seed: int  # the group's, for what its episodes must have in common
    settings: Sequence[Request]  # each episode's sampling settings and seed
    client: Client
    renderer: Renderer
    context: int


class World(Protocol):
    async def step(self, messages: dict[str, Message]) -> Answer: ...


class Play:
    """One episode, with a trace for each agent. The agents that an answer names speak next, side by side."""

    def __init__(self, stage: Stage, index: int) -> None:
        self.ending: Ending = "max_turns"
        self._stage, self._index = stage, index
        self._traces: dict[str, Trace] = {}
        self._rewards: list[dict[str, float]] = []
        self._error: str | None = None

    async def run(self, world: World, answer: Answer, max_turns: int) -> None:
        stage = self._stage
        self._take(answer)
        for _ in range(max_turns):
            traces = {agent: self._traces[agent] for agent in answer.replies}
            said = await gather(
                t.speak(stage.client, stage.settings[self._index], stage.context) for t in traces.values()
            )
            messages = {agent: message for agent, message in zip(traces, said, strict=True) if message}
            if len(messages) < len(traces):
                self.ending = "max_tokens"
                if not any(trace.episode.turns for trace in self._traces.values()):
                    self.fail(f"began with messages that fill the context of {stage.context} tokens")
                return
            self._take(answer := await world.step(messages))
            if answer.done:
                self.ending = "completed"
                return

    def fail(self, error: str) -> None:
        self.ending, self._error = "failed", error

    def episodes(self) -> list[Episode]:
        """Those of the agents that spoke. A play in which none did still counts, as one episode."""
        traces = list(self._traces.values()) or [Trace(self._stage.renderer, self._index)]
        episodes = [trace.episode for trace in traces if trace.episode.turns] or [traces[0].episode]
        for episode in episodes:
            episode.ending = self.ending
            if self._error:
                episode.errors[ENVIRONMENT] = self._error
            elif self._rewards:
                episode.scores[ENVIRONMENT] = fsum(paid.get(episode.agent, 0.0) for paid in self._rewards)
        return episodes

    def _take(self, answer: Answer) -> None:
        for agent, replies in answer.replies.items():
            if agent not in self._traces:
                if not (replies or answer.done):
                    raise UserError(f"env {self._stage.draw.env!r} has {agent!r} speak without any message")
                self._traces[agent] = Trace(self._stage.renderer, self._index, agent)
            self._traces[agent].hear(replies)
        if answer.rewards is not None:
            for agent in answer.rewards.keys() - self._traces.keys():  # a game may end before its turn
                _warn_once(self._stage.draw.env, agent)
            self._rewards.append(answer.rewards)


@cache
def _warn_once(env: str, agent: str) -> None:
    logger.warning("Env %r rewards %r, who has had no message, so that reward trains nothing.", env, agent)


class Player:
    """Plays an env's multi-turn episodes. There is a subclass for each kind of environment."""

    tools: Sequence[Schema] = ()
    gives_reward = True
    usual_concurrency = 256

    def __init__(self, config: EnvConfig) -> None:
        self.config = config
        self._slots = asyncio.Semaphore(config.max_concurrent or self.usual_concurrency)

    async def start(self) -> None: ...

    async def aclose(self) -> None:
        """Also called after a `start` that failed half-way."""

    async def play(self, stage: Stage) -> Group:
        async def in_a_slot(index: int) -> list[Episode]:
            async with self._slots:
                return await self.play_one(stage, index)

        plays = await gather(map(in_a_slot, range(len(stage.settings))))
        return Group(stage.draw, stage.task, [episode for play in plays for episode in play])

    async def play_one(self, stage: Stage, index: int) -> list[Episode]:
        raise NotImplementedError
