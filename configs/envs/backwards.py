"""A taskset written to verifiers' own interface. Nothing in it knows of skerry."""

import random
from collections.abc import Iterator
from difflib import SequenceMatcher

import verifiers.v1 as vf

__all__ = ["BackwardsTaskset"]

WORDS = [
    "anchor",
    "beacon",
    "cliff",
    "ferry",
    "gull",
    "harbour",
    "net",
    "reef",
    "sail",
    "tide",
    "wave",
    "wind",
]


class BackwardsData(vf.TaskData):
    answer: str


class BackwardsTask(vf.Task[BackwardsData]):
    @vf.reward()
    async def likeness(self, trace: vf.Trace) -> float:
        return SequenceMatcher(None, trace.last_reply, self.data.answer).ratio()


class BackwardsTaskset(vf.Taskset[BackwardsTask, vf.TasksetConfig]):
    INFINITE = True

    def load(self) -> Iterator[BackwardsTask]:
        draw = random.Random(0)
        while True:
            words = draw.sample(WORDS, 3)
            prompt = f"Reverse the order of these words: {' '.join(words)}"
            yield BackwardsTask(BackwardsData(prompt=prompt, answer=" ".join(words[::-1])), self.config.task)
