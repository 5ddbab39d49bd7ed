"""Writes the quickstart's two files. No triple of words is in both."""

import json
import random
from itertools import permutations
from pathlib import Path

NOUNS = (
    "apple bird book bread bridge candle castle chair cloud desert door eagle flower forest garden glass "
    "hammer horse house island lemon market mirror moon mountain ocean orange paper pencil piano rabbit "
    "river rocket shadow silver stone table tiger window zebra"
)

if __name__ == "__main__":
    triples = random.Random(0).sample(list(permutations(NOUNS.split(), 3)), 576)
    for split, part in [("test", triples[:64]), ("train", triples[64:])]:
        rows = [
            {
                "prompt": f"Reverse the order of these words: {' '.join(words)}",
                "answer": " ".join(words[::-1]),
            }
            for words in part
        ]
        Path(__file__).with_name(f"words-{split}.jsonl").write_text(
            "".join(json.dumps(r) + "\n" for r in rows)
        )
