"""The recipes' environments: for one agent, for two who take turns, and for a proposer and solvers."""

import random
import re
from statistics import fmean

from skerry.envs import Step
from skerry.episodes import Message, Messages, Task


def _number(message: Message) -> int | None:
    """The last whole number that it holds."""
    numbers = re.findall(r"\d{1,9}", message["content"])
    return int(numbers[-1]) if numbers else None


class Guess:
    """Find a number from "higher" and "lower". A group's episodes share `seed`, and so the number."""

    def reset(self, task: Task, seed: int) -> str | Messages:
        self._secret = random.Random(seed).randint(1, task.columns["highest"])
        return task.prompt

    def step(self, message: Message) -> Step:
        if (guess := _number(message)) is None:
            return Step("Answer with a number.", reward=-0.1)
        if guess == self._secret:
            return Step(reward=1.0, done=True)
        return Step("Higher." if guess < self._secret else "Lower.")


class Nim:
    """Two agents take one or two stones in turn. The last stone wins, and a move against the rules loses."""

    def reset(self, task: Task) -> dict[str, str]:
        self._rules, self._stones = task.prompt, task.columns["stones"]
        self._told: set[str] = set()
        return self._ask("first")

    def step(self, messages: dict[str, Message]) -> Step:
        ((agent, message),) = messages.items()
        other, taken = "second" if agent == "first" else "first", _number(message)
        if taken not in (1, 2) or taken > self._stones:
            return Step(reward={agent: -1.0}, done=True)  # the other gains nothing by it
        self._stones -= taken
        return Step(self._ask(other)) if self._stones else Step(reward={agent: 1.0, other: -1.0}, done=True)

    def _ask(self, agent: str) -> dict[str, str]:
        rules = "" if agent in self._told else f"{self._rules} "
        self._told.add(agent)
        return {agent: f"{rules}Stones left: {self._stones}. Answer 1 or 2."}


class ProposeAndSolve:
    """The proposer sets a sum, and earns the most where half of the solvers get it right."""

    def __init__(self, solvers: int = 4) -> None:
        self._solvers = [f"solver/{number}" for number in range(solvers)]

    def reset(self, task: Task) -> dict[str, str | Messages]:
        return {"proposer": task.prompt}

    def step(self, messages: dict[str, Message]) -> Step:
        if "proposer" in messages:
            if not (terms := re.search(r"(\d{1,9}) *\+ *(\d{1,9})", messages["proposer"]["content"])):
                return Step(reward={"proposer": -0.5}, done=True)
            self._answer = int(terms[1]) + int(terms[2])
            return Step(
                dict.fromkeys(self._solvers, f"What is {terms[1]} + {terms[2]}? Answer with the number.")
            )
        right = {solver: float(_number(message) == self._answer) for solver, message in messages.items()}
        share = fmean(right.values())
        return Step(reward=right | {"proposer": 4 * share * (1 - share)}, done=True)
