"""Writes the quickstart's task and the islands' second one. No list of words is in both splits."""

import json
import random
from collections.abc import Callable
from itertools import permutations
from pathlib import Path

Words = tuple[str, ...]

NOUNS = (
    "apple bird book bread bridge candle castle chair cloud desert door eagle flower forest garden glass "
    "hammer horse house island lemon market mirror moon mountain ocean orange paper pencil piano rabbit "
    "river rocket shadow silver stone table tiger window zebra"
)


def write(name: str, length: int, request: str, answer: Callable[[Words], Words]) -> None:
    lists = random.Random(0).sample(list(permutations(NOUNS.split(), length)), 576)
    for split, part in [("test", lists[:64]), ("train", lists[64:])]:
        rows = [
            {"prompt": f"{request}: {' '.join(words)}", "answer": " ".join(answer(words))} for words in part
        ]
        Path(__file__).with_name(f"{name}-{split}.jsonl").write_text(
            "".join(json.dumps(r) + "\n" for r in rows)
        )


if __name__ == "__main__":
    write("words", 3, "Reverse the order of these words", lambda words: words[::-1])
    write("picks", 4, "Give the first and the last of these words", lambda words: (words[0], words[-1]))
