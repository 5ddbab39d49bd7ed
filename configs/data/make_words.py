"""Writes the tasks of the quickstart, the second island and `skerry init`. No list is in both splits."""

import csv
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


def write_template(split: str, count: int) -> None:
    """The start of the quickstart's task, as CSV."""
    lines = Path(__file__).with_name(f"words-{split}.jsonl").read_text().splitlines()[:count]
    with (Path(__file__).parents[1] / "init" / f"{split}.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, ["prompt", "answer"], lineterminator="\n")
        table.writeheader()
        table.writerows(map(json.loads, lines))


if __name__ == "__main__":
    write("words", 3, "Reverse the order of these words", lambda words: words[::-1])
    write("picks", 4, "Give the first and the last of these words", lambda words: (words[0], words[-1]))
    write_template("train", 128)
    write_template("test", 32)
