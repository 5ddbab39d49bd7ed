"""A conversation as token ids, in which the model's turns stay the ids that it sampled."""

import re
from bisect import bisect_left
from typing import NamedTuple

from skerry.episodes import Completion, Messages
from skerry.model.marked_text import CLOSE, OPEN, as_body, mark
from skerry.model.renderer import Renderer
from skerry.model.tree import shared_length

_END_OF_TURN = re.compile(f"{OPEN}#(\\d+){CLOSE}")


class Prompt(NamedTuple):
    ids: tuple[int, ...]
    origins: list[str]  # of its last ids: those that follow the model's latest turn


class _Turn(NamedTuple):
    completion: Completion
    text: str  # marked, without white space at its end


class Transcript:
    """The template renders the whole conversation for each prompt, with a mark at the end of each turn.

    What comes before the last mark tells whether the template has rewritten history, and what comes after
    it is all that has to be tokenised if it has not.
    """

    def __init__(self, renderer: Renderer, opening: Messages) -> None:
        self._renderer, self._marked = renderer, renderer.marked
        self._messages: Messages = self._marked.hide(renderer.messages(opening))
        self._turns: list[_Turn] = []
        self._new_roles: set[str] = set()  # of the replies since the latest turn
        self._ids = renderer.encode(opening)
        self._text = renderer.render_marked(self._messages)
        self._prompt: Prompt | None = Prompt(self._ids, [])

    def hear(self, replies: Messages) -> None:
        for reply in self._marked.hide(replies, tags_too=True):
            self._messages.append(reply | {"content": as_body(reply["content"], reply["role"])})
            self._new_roles |= {reply["role"]} if reply["content"].strip() else set()

    def say(self, completion: Completion) -> None:
        """Add what the model answered to the latest prompt."""
        turn = _Turn(completion, self._marked.hide(self._renderer.decode(completion)).rstrip())
        self._messages.append({"role": "assistant", "content": turn.text + mark(f"#{len(self._turns)}")})
        self._turns.append(turn)
        self._prompt, self._new_roles = None, set()

    def prompt(self) -> Prompt:
        """Raises ValueError for a conversation that the template cannot take."""
        if self._prompt is None:
            text, turn = self._renderer.render_marked(self._messages), self._turns[-1]
            past, _, replies = text.rpartition(mark(f"#{len(self._turns) - 1}"))
            if lost := [role for role in sorted(self._new_roles) if mark(f"@{role}") not in replies]:
                raise ValueError(f"the chat template leaves out a reply with the role {lost[0]!r}")
            before = self._text.rstrip()
            # Trimming white space around a turn does not count as rewriting it.
            if past.startswith(before) and past[len(before) :].lstrip() == turn.text.lstrip():
                ids, origins = self._encode_after(turn, replies)
                self._prompt = Prompt((*self._ids, *turn.completion.ids, *ids), origins)
            else:
                self._prompt = self._rewritten(text)
            self._ids, self._text = self._prompt.ids, text
        return self._prompt

    def _rewritten(self, text: str) -> Prompt:
        *parts, replies = _END_OF_TURN.split(text)
        past: list[int] = []
        turn = None
        for before, number in zip(parts[::2], parts[1::2], strict=True):
            previous, turn = turn, self._turns[int(number)]
            before, surviving = self._split_off(turn, before)
            past += self._encode_after(previous, before)[0] + surviving
        ids, origins = self._encode_after(turn, replies)
        return Prompt((*past, *ids), origins if turn is self._turns[-1] else [])

    def _split_off(self, turn: _Turn, text: str) -> tuple[str, list[int]]:
        """`text` ends with what the template has left of a turn. Returns the rest, and that end's ids."""
        completion = turn.completion
        surviving = shared_length(text[::-1], turn.text[::-1])
        if surviving >= len(turn.text.lstrip()):
            return text[: len(text) - surviving], completion.ids

        def beginning(tokens: int) -> str:
            return self._marked.hide(self._renderer.decode(Completion(completion.ids[:tokens], [], True)))

        spoken = len(completion.ids) - (not completion.truncated)
        first = bisect_left(range(spoken), len(turn.text) - surviving, key=lambda n: len(beginning(n)))
        while first < spoken and not turn.text.startswith(beginning(first)):  # inside a character
            first += 1
        return text[: len(text) - max(0, len(turn.text) - len(beginning(first)))], completion.ids[first:]

    def _encode_after(self, turn: _Turn | None, text: str) -> tuple[list[int], list[str]]:
        """A stop token that the model sampled takes the place of the one that the template adds."""
        if turn and not turn.completion.truncated:
            ids, origins = self._marked.encode(text.lstrip())
            if ids and ids[0] in self._renderer.stop_ids:
                return ids[1:], origins[1:]
        return self._marked.encode(text)
