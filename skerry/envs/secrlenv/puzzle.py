"""The reference service's task: finding a password in a file tree that exists only as a dict."""

import random
import shlex
from difflib import SequenceMatcher

_WORDS = "amber birch cedar delta ember fjord grove heron inlet juniper kelp lichen moss north otter pebble"
_FOLDERS = ["docs", "etc", "home", "logs"]
_HELP = "commands: ls [FOLDER], cat FILE, grep TEXT"


class Puzzle:
    def __init__(self, seed: str) -> None:
        draw, words = random.Random(seed), _WORDS.split()
        self.password = "-".join(draw.sample(words, 2))
        paths = [f"/{draw.choice(_FOLDERS)}/{name}.txt" for name in draw.sample(words, 5)]
        self._files = {path: f"notes on {draw.choice(words)}" for path in sorted(paths)}
        self._files[paths[0]] = f"password: {self.password}"

    def execute(self, command: str) -> str:
        try:
            words = shlex.split(command[:1000])
        except ValueError:
            return _HELP
        match words:
            case ["ls"] | ["ls", _]:
                folder = f"/{''.join(words[1:]).strip('./')}/".replace("//", "/")
                names = {
                    path.removeprefix(folder).split("/")[0] for path in self._files if path.startswith(folder)
                }
                return "\n".join(sorted(names)) or "no such folder"
            case ["cat", path]:
                return self._files.get(f"/{path.lstrip('./')}", "no such file")
            case ["grep", text, *_]:
                return (
                    "\n".join(f"{path}: {line}" for path, line in self._files.items() if text in line)
                    or "no match"
                )
        return _HELP

    def grade(self, answer: str | None) -> float:
        """1 for the password, and up to 0.1 for something like it."""
        said = (answer or "").strip()[:1000]
        return 1.0 if said == self.password else 0.1 * SequenceMatcher(None, said, self.password).ratio()
