"""Text that remembers, through a chat template, which of its parts the template did not write.

A mark is a label between two private-use characters. `hide` turns the opening one into a mark as well, so no
message can forge one.
"""

import re
from functools import cached_property
from itertools import pairwise
from typing import Any

from skerry.episodes import TEMPLATE

OPEN, CLOSE = "\U0010fffd", "\U0010fffc"
_MARK = re.compile(f"{OPEN}([@#]?\\w+){CLOSE}")


def mark(label: str) -> str:
    return f"{OPEN}{label}{CLOSE}"


def as_body(text: str, role: str) -> str:
    """Marks a reply's body. The marks go inside any white space, which the template may want to trim."""
    core = text.strip()
    return text.replace(core, f"{mark(f'@{role}')}{core}{mark(f'@{TEMPLATE}')}", 1) if core else text


def _any_of(spellings: list[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True))) or '(?!)'})")


class MarkedText:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.special_ids = {t.content: i for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        # Such as Qwen's <tool_response>: tokens of their own that the model writes, yet not marked special.
        added = [t.content for t in tokenizer.added_tokens_decoder.values() if not t.special]
        self._tags = {spelling for spelling in added if re.fullmatch(r"<.+>|\[.+\]", spelling)}
        self._spellings = [*self.special_ids, OPEN, *sorted(self._tags)]
        self._hidden = {False: _any_of([*self.special_ids, OPEN]), True: _any_of(self._spellings)}
        self._special = _any_of(list(self.special_ids))

    @cached_property
    def longest_token(self) -> int:
        """In characters, or more."""
        return max(map(len, self._tokenizer.get_vocab()))

    def hide(self, value: Any, tags_too: bool = False) -> Any:
        """A copy of text or messages with a mark in place of each spelling of a special token."""
        if isinstance(value, str):
            return self._hidden[tags_too].sub(lambda match: mark(str(self._spellings.index(match[0]))), value)
        if isinstance(value, dict):
            return {self.hide(key, tags_too): self.hide(item, tags_too) for key, item in value.items()}
        return [self.hide(item, tags_too) for item in value] if isinstance(value, list) else value

    def encode(self, text: str) -> tuple[list[int], list[str]]:
        """Ids, in which what was hidden is ordinary text, and each one's origin: TEMPLATE or a role."""
        ids: list[int] = []
        origins: list[str] = []
        pieces, origin = self._special.split(text), TEMPLATE
        for special, following in zip(["", *pieces[1::2]], pieces[::2], strict=True):
            plain, by_character, cuts = "", [], []
            for place, part in enumerate(_MARK.split(following)):
                if place % 2 and part.startswith("@"):
                    origin = part[1:]
                    continue
                shown = self._spellings[int(part)] if place % 2 and part.isdecimal() else part
                if place % 2 and shown in self._tags:  # no option makes a tokenizer split these
                    cuts.append(len(plain) + 1)
                plain += shown
                by_character += [origin] * len(shown)
            spells = bool(self._special.search(plain))
            if special and spells:
                ids.append(self.special_ids[special])
                origins.append(TEMPLATE)
            elif special:  # with the text that follows, since a tokenizer treats a text's start differently
                plain, by_character = special + plain, [TEMPLATE] * len(special) + by_character
                cuts = [cut + len(special) for cut in cuts]
            for first, last in pairwise([0, *cuts, len(plain)]):
                for token, start, end in self._tokenize(plain[first:last], spells):
                    ids.append(token)
                    covered = by_character[first + start : first + max(end, start + 1)]
                    origins.append(next((found for found in covered if found != TEMPLATE), TEMPLATE))
        return ids, origins

    def _tokenize(self, text: str, as_text: bool) -> list[tuple[int, int, int]]:
        """Each id with its span. Without spans, which slow tokenizers lack, all counts as the first."""
        found = self._tokenizer(
            text,
            add_special_tokens=False,
            split_special_tokens=as_text,
            return_offsets_mapping=self._tokenizer.is_fast,
            verbose=False,
        )
        spans = found.get("offset_mapping") or [(0, 0)] * len(found["input_ids"])
        return [(token, start, end) for token, (start, end) in zip(found["input_ids"], spans, strict=True)]
