"""Writes the calculator recipes' files. The demonstrations use symbols, and the tasks use words."""

import json
import random
from pathlib import Path
from typing import Any

WORDINGS = {
    "+": ["Increase {a} by {b}.", "What is {b} more than {a}?"],
    "-": ["Subtract {b} from {a}.", "What is {b} less than {a}?", "Decrease {a} by {b}."],
    "*": ["Multiply {a} by {b}.", "What is the product of {a} and {b}?", "What is {a} times {b}?"],
}


def task(draw: random.Random, is_demonstration: bool) -> dict[str, Any]:
    b, a = sorted(draw.sample(range(1000, 10000), 2))
    sign, wording = draw.choice([(sign, wording) for sign in WORDINGS for wording in WORDINGS[sign]])
    answer = str({"+": a + b, "-": a - b, "*": a * b}[sign])
    if not is_demonstration:
        return {"prompt": wording.format(a=a, b=b), "answer": answer}
    call = {"name": "calculate", "arguments": {"expression": f"{a} {sign} {b}"}}
    completion = [
        {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call}]},
        {"role": "tool", "content": answer},
        {"role": "assistant", "content": answer},
    ]
    return {"prompt": f"What is {a} {sign} {b}?", "answer": answer, "completion": completion}


if __name__ == "__main__":
    draw = random.Random(0)
    for name, size in [("test", 64), ("train", 256), ("demonstrations", 80)]:
        rows = [json.dumps(task(draw, name == "demonstrations")) + "\n" for _ in range(size)]
        Path(__file__).with_name(f"sums-{name}.jsonl").write_text("".join(rows))
