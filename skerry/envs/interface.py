"""What a user's environment returns, and checking it.

An environment is an object for one episode, with `reset(task)`, `step(message)` and optionally `close()`,
each sync or async. With several agents, messages, replies and rewards are dicts by agent.
"""

import asyncio
import inspect
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

from skerry.episodes import Message, Messages, Task

_ROLES = ("system", "user", "assistant", "tool")


class Step(NamedTuple):
    """What `step` returns. A plain tuple of three does as well."""

    reply: Any = None  # text from the user, or messages; or a dict of those, for the agents that speak next
    reward: Any = 0.0  # added to the episode's; None adds nothing, not even a zero
    done: bool = False


@dataclass
class Answer:
    """A step in its one checked form. A single agent is named ""."""

    replies: dict[str, Messages]
    rewards: dict[str, float] | None = None
    done: bool = False


class Misuse(Exception):
    """The environment broke its contract, which no other episode would mend."""


class CheckedEnvironment:
    """Calls a user's object, on the thread that it was made on and outside any event loop."""

    def __init__(self, make: Callable[[Callable[[Any], Any]], Any]) -> None:
        self._runner = asyncio.Runner()
        self._make = make
        self._environment: Any = None

    def reset(self, task: Task, seed: int) -> Answer:
        self._environment = self._make(self.settle)
        opening = self.settle(call_reset(self._environment, task, seed))
        self._has_agents = _is_by_agent(opening)
        replies = self._replies("reset", opening)
        if not (replies and all(replies.values())):
            raise Misuse("reset must return the first messages, such as task.prompt")
        return Answer(replies)

    def step(self, messages: dict[str, Message]) -> Answer:
        result = self.settle(self._environment.step(messages if self._has_agents else messages[""]))
        if not (isinstance(result, tuple) and len(result) == 3):
            raise Misuse(f"step must return (reply, reward, done), not {repr(result)[:60]}")
        answer = Answer(self._replies("step", result[0]), self._rewards(result[1]), bool(result[2]))
        if not (answer.done or answer.replies):
            raise Misuse("step named no agent to speak next, yet is not done")
        return answer

    def close(self) -> None:
        try:
            if hasattr(self._environment, "close"):
                self.settle(self._environment.close())
        finally:
            self._runner.close()

    def settle(self, result: Any) -> Any:
        return self._runner.get_loop().run_until_complete(result) if inspect.isawaitable(result) else result

    def _replies(self, method: str, value: Any) -> dict[str, Messages]:
        if not self._has_agents:
            return {"": _messages(method, value)}
        if value is not None and not (_is_by_agent(value) and all(isinstance(a, str) and a for a in value)):
            raise Misuse(f"{method} must give its replies as a dict by agent's name, not {repr(value)[:60]}")
        return {agent: _messages(method, reply) for agent, reply in (value or {}).items()}

    def _rewards(self, value: Any) -> dict[str, float] | None:
        if value is None:
            return None
        if self._has_agents and not isinstance(value, dict):
            if value != 0:
                raise Misuse(f"step must give its rewards as a dict by agent's name, not {repr(value)[:60]}")
            return {}
        rewards = {}
        for agent, reward in (value if self._has_agents else {"": value}).items():
            reward = reward.tolist() if hasattr(reward, "tolist") else reward
            if not isinstance(reward, Real) or not math.isfinite(reward):
                raise Misuse(f"step gave the reward {repr(reward)[:60]}, which is not a finite number")
            rewards[agent] = float(reward)
        return rewards


def call_reset(environment: Any, task: Task, seed: int) -> Any:
    takes_seed = "seed" in inspect.signature(environment.reset).parameters
    return environment.reset(task, seed=seed) if takes_seed else environment.reset(task)


def storable(value: Any) -> Any:
    """Plain JSON values without half of a surrogate pair, which neither a tokenizer nor Parquet takes."""
    return json.loads(json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace"))


def _is_by_agent(value: Any) -> bool:
    return isinstance(value, dict) and "role" not in value


def _messages(method: str, value: Any) -> Messages:
    if isinstance(value, str):
        value = {"role": "user", "content": value}
    messages = [] if value is None else value if isinstance(value, list) else [value]
    for message in messages:
        if not (
            isinstance(message, dict)
            and message.get("role") in _ROLES
            and isinstance(message.get("content"), str)
        ):
            raise Misuse(
                f"{method} gave {repr(message)[:60]}, which is neither text nor a message with a `role` "
                f"({', '.join(_ROLES)}) and text as its `content`"
            )
    return storable(messages)
