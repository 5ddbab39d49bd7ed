"""The workloads that skerry and TRL both run, each as a config and a data file."""

import json
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

HERE = Path(__file__).resolve().parent
RECIPES = HERE.parent / "configs"
CONFIG = """
name = "quickstart"
model = "HuggingFaceTB/SmolLM2-{w.size}-Instruct"
steps = {steps}
groups_per_step = {w.groups}
group_size = {w.group_size}
sampling = {{ max_tokens = {w.max_tokens} }}
optimizer = {{ lr = 1e-6 }}
{lora}

[[envs]]
name = "gsm8k"
data = "{data}"
prompt_column = "question"
shuffle = false
rewards = ["{here}/digits.py:digit_share"]
"""


@dataclass(frozen=True)
class Workload:
    """Steps on GSM8K's questions, in order."""

    groups: int = 4
    group_size: int = 8
    max_tokens: int = 32
    size: str = "135M"
    lora_rank: int | None = None
    questions: tuple[int, ...] = (1,)
    """How many questions are joined into a prompt, in turn. Each is about 57 tokens."""

    def config(self, gsm8k, steps, folder):
        """The config's text. Its data file is written into `folder`."""
        rows = map(json.loads, gsm8k.read_text().splitlines())
        prompts = (
            {"question": "\n".join(row["question"] for row in islice(rows, count)), "answer": ""}
            for count in islice(cycle(self.questions), steps * self.groups)
        )
        data = Path(folder, "questions.jsonl")
        data.write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))
        lora = f"lora = {{ rank = {self.lora_rank} }}" if self.lora_rank else ""
        return CONFIG.format(w=self, steps=steps, lora=lora, data=data, here=HERE)


WORKLOADS = {
    "prompt-heavy": Workload(),
    "decode-heavy": Workload(max_tokens=128),
    "lora": Workload(groups=2, lora_rank=16),
    "360M": Workload(groups=1, size="360M"),
    "long-prompts": Workload(groups=1, group_size=4, questions=(17,)),
    "groups-of-2": Workload(groups=8, group_size=2),
    "groups-of-32": Workload(groups=1, group_size=32, max_tokens=16),
    "uneven": Workload(groups=2, group_size=4, questions=(1, 7)),
}


def quickstart_config():
    return (RECIPES / "quickstart.toml").read_text().replace('"data/', f'"{RECIPES}/data/')
