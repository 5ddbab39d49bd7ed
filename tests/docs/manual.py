"""The README and the pages under docs/, parsed."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    kind: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"

    @property
    def file_name(self):
        """Of a block that starts with a comment such as `# rewards.py`."""
        return (match := re.match(r"# ([\w-]+\.(?:toml|py|csv))(:|\n)", self.text)) and match[1]


@cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    """An indented block has no kind."""
    found = [token for token in tokens(page) if token.type in ("fence", "code_block")]
    return [Block(page, token.map[0] + 1, token.info.strip(), token.content) for token in found]


def inline(page, *types):
    return [child for token in tokens(page) for child in token.children or () if child.type in types]


def anchors(page):
    """As GitHub makes them from the headings."""
    found = []
    for before, token in zip(tokens(page), tokens(page)[1:], strict=False):
        if before.type == "heading_open":
            title = "".join(child.content for child in token.children)
            found.append(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
    return {f"{name}-{n}" if (n := found[:at].count(name)) else name for at, name in enumerate(found)}


def commands(script):
    """The words of each simple command, without redirections. One inside `$(...)` comes first."""
    for line in script.replace("\\\n", " ").splitlines():
        for inner in re.findall(r"\$\(([^()]*)\)", line):
            yield from commands(inner)
        lexer = shlex.shlex(re.sub(r"\$\([^()]*\)", "OUTPUT", line), posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for is_operator, group in groupby(lexer, lambda word: word in ("&&", "||", "|", ";", "&")):
            words = list(group)
            if not is_operator:
                yield words[: min((at for at, w in enumerate(words) if w in ("<", ">", ">>")), default=None)]
