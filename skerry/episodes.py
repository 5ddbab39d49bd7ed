"""The plain types that data passes through, from a row of a file to a gradient.

A `Task` is drawn (`Draw`) and played several times. Each play is an `Episode`, which sends `Request`s to a
`Client` and keeps the `Completion`s as `Sample`s. The episodes of one draw are a `Group`. Rewards score
them, an algorithm turns the scores into each sample's per-token streams, and the trainer sees only samples.

Where a play has several agents, each one's trace is an `Episode` of the group, and they share an `index`.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Literal, Protocol

Message = dict[str, Any]
Messages = list[Message]
Component = Literal["rl", "ce", "ref_kl"]
Ending = Literal["completed", "max_turns", "max_tokens", "timeout", "failed"]

ENVIRONMENT = "environment"  # the name of an environment's own reward, and of its errors
SAMPLED, TEMPLATE = "sampled", "template"  # a token's origin, unless it is the body of a reply


def as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def split_reasoning(text: str) -> tuple[str, str, str]:
    """A turn's finished reasoning, what it then says, and any reasoning that it leaves unfinished."""
    before, end, rest = text.rpartition("</think>")
    said, start, after = rest.partition("<think>")
    return before + end, said, start + after


def readable(messages: Messages) -> str:
    """A conversation as text. All but the speakers' lines are indented, so no message can forge one."""
    lines = []
    for message in messages:
        lines.append(" ".join(f"{message['role']} {message.get('name', '')}".split()) + ":")
        lines += [f"    {line}" for line in str(message.get("content") or "").splitlines()]
        for call in message.get("tool_calls") or ():
            lines.append(f"  calls {json.dumps(call.get('function', call), default=str)}")
    return "\n".join(lines)


@dataclass(frozen=True, slots=True)
class Task:
    prompt: str | Messages
    columns: dict[str, Any]
    place: str  # "line 7" or "row 3", for messages


@dataclass(frozen=True, slots=True)
class Draw:
    """An env's `number`th task since the run began. Its number fixes all of its random choices."""

    env: str
    number: int
    task: int  # its index in the env
    retry: int = 0
    ledger: str = ""  # what the group that it retries has handed on


@dataclass(frozen=True, slots=True)
class Request:
    prompt: tuple[int, ...]
    max_tokens: int
    temperature: float  # 0 is greedy
    seed: int
    top_k: int = 0
    top_p: float = 1.0
    logprobs: bool = True  # with the kept tokens; only a sample that the policy trains on needs them
    multi_turn: bool = False  # it may extend an earlier request, and a later one may extend it

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1)


@dataclass(slots=True)
class Completion:
    ids: list[int]  # as sampled, with the stop token if one came
    logprobs: list[float]  # at the request's temperature
    truncated: bool
    policy_version: int | None = None  # None for a frozen model
    kept: list[Sequence[int]] | None = None  # for each token, those that top-k and top-p left to draw from


@dataclass(slots=True)
class Said:
    """What a model with another tokenizer answered."""

    text: str
    truncated: bool


class Client(Protocol):
    """Anything that continues token ids."""

    async def generate(self, request: Request) -> Completion: ...


class ScoringClient(Client, Protocol):
    async def score(self, prompt: tuple[int, ...], completion: Sequence[int]) -> list[float]:
        """The logprob of each token of `completion`, at temperature 1."""


@dataclass(slots=True)
class Sample:
    """One token sequence to train on. Every stream has a value for each token of `completion`."""

    prompt: tuple[int, ...]
    completion: list[int]
    sampler_logprobs: list[float]  # empty unless the live policy sampled it
    temperature: float
    advantages: list[float] | None = None
    ref_logprobs: list[float] | None = None
    weights: dict[Component, list[float]] = field(default_factory=dict)
    policy_version: int | None = None  # that sampled it; None never ages
    kept: list[Sequence[int]] | None = None
    regularised: bool = False  # the `rl` loss has a term that needs no advantage
    # With several turns, `completion` holds the replies between them: SAMPLED, TEMPLATE or a reply's role.
    origins: list[str] | None = None
    outcome: float | None = None  # the reward that a critic is to learn to expect
    values: list[float] | None = None  # what it expects before each token

    @property
    def ids(self) -> tuple[int, ...]:
        return (*self.prompt, *self.completion)

    @property
    def sampled(self) -> list[bool]:
        """Which tokens of `completion` are the model's own. The others' `sampler_logprobs` mean nothing."""
        if self.origins is None:
            return [True] * len(self.completion)
        return [origin == SAMPLED for origin in self.origins]

    def weigh(self, component: Component, weight: float = 1.0) -> None:
        """Give the model's own tokens this weight, and the replies none."""
        self.weights[component] = [weight if is_own else 0.0 for is_own in self.sampled]

    @property
    def has_signal(self) -> bool:
        """Whether any loss term on this sample can be other than zero."""
        return self.outcome is not None or any(
            any(weights) and (component != "rl" or self.regularised or any(self.advantages or ()))
            for component, weights in self.weights.items()
        )


@dataclass(slots=True)
class Episode:
    samples: list[Sample]
    text: str  # of the last turn
    truncated: bool
    reward: float | None = None  # None: left out of the baseline and of training
    scores: dict[str, float | None] = field(default_factory=dict)  # by reward, before weighting
    errors: dict[str, str] = field(default_factory=dict)  # by reward
    extras: dict[str, str] = field(default_factory=dict)  # from a reward's log_extra
    advantage: float | None = None
    index: int = 0  # which of the group's plays it is
    agent: str = ""  # such as "solver/2"; empty where there is only one
    opening: Messages | None = None  # with several turns, the messages before the first
    messages: Messages = field(default_factory=list)  # and all that follow, tool calls included
    turns: int = 1
    ending: Ending = "completed"
    evidence: Any = None  # what a filter needs to verify the reward

    @property
    def role(self) -> str:
        """The kind of agent: its name up to a slash."""
        return self.agent.partition("/")[0]

    @property
    def sampled_ids(self) -> list[int]:
        return [token for sample in self.samples for token in compress(sample.completion, sample.sampled)]

    def credit(self, advantage: float) -> None:
        """Give every sampled token this advantage under the `rl` component."""
        self.advantage = advantage
        for sample in self.samples:
            sample.advantages = [advantage if is_own else 0.0 for is_own in sample.sampled]
            sample.weigh("rl")


@dataclass(slots=True)
class Group:
    draw: Draw
    task: Task
    episodes: list[Episode]
    metrics: list[tuple[str, float]] = field(default_factory=list)  # from a reward's log_metric
    rejected_by: str | None = None  # the filter that kept it from training
    ledger: str = ""  # for the draw of its retry

    @property
    def samples(self) -> list[Sample]:
        return [sample for episode in self.episodes for sample in episode.samples]

    @property
    def plays(self) -> list[list[Episode]]:
        """The episodes, with the agents of each play together."""
        by_index: dict[int, list[Episode]] = {}
        for episode in self.episodes:
            by_index.setdefault(episode.index, []).append(episode)
        return list(by_index.values())

    @property
    def scored(self) -> list[tuple[Episode, float]]:
        return [(episode, episode.reward) for episode in self.episodes if episode.reward is not None]
