"""Tiny real models and projects, built on the spot."""

import asyncio
import json
import random
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from skerry.algorithms.objective import Objective
from skerry.concurrency import gather
from skerry.config.inference import LocalInferenceConfig
from skerry.config.learning import IpoConfig
from skerry.config.schema import OptimizerConfig, TrainerConfig
from skerry.episodes import Request, Sample
from skerry.inference.compute import Compute
from skerry.inference.local import LocalEngine
from skerry.model.policy import Policy
from skerry.trainer.trainer import Trainer

BOS, EOS, END_OF_TURN = 0, 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "assistant:{% if think %}<think>{% endif %}"
)
SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
}
WINDOW = {"sliding_window": 5}
ARCHITECTURES = {
    "llama": SHAPE | {"tie_word_embeddings": True},
    "qwen3": SHAPE,
    "gemma2": SHAPE | WINDOW | {"attn_logit_softcapping": 0.1, "final_logit_softcapping": 2.0},
    "granite": SHAPE | {"logits_scaling": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "gpt2": {
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 512,
        "scale_attn_by_inverse_layer_idx": True,
    },
    "gemma": SHAPE,
    "gemma3_text": SHAPE | WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
    "mistral": SHAPE | WINDOW,
    "olmo2": SHAPE,
    "qwen2": SHAPE | WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


def make_tokenizer(template=TEMPLATE):
    """Bytes, plus the one merged token "ab"."""
    symbols = ["<s>", "</s>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    core.add_special_tokens(symbols[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def make_module(architecture="llama", vocab_size=260, seed=0, **changes):
    torch.manual_seed(seed)
    tokens = {"vocab_size": vocab_size, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    settings = tokens | {"initializer_range": 0.2} | ARCHITECTURES[architecture] | changes
    config = AutoConfig.for_model(architecture, **settings)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save_model(folder, architecture="llama", **changes):
    module = make_module(architecture, **changes)
    module.generation_config.eos_token_id = [EOS, END_OF_TURN]
    module.generation_config.repetition_penalty = 5.0  # which skerry must ignore
    module.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def make_policy(architecture="llama", stop_ids=(EOS,), lora=None, **changes):
    return Policy(make_module(architecture, **changes), frozenset(stop_ids), lora)


def make_trainer(policy, loss=None, **settings):
    return Trainer(policy, TrainerConfig(**settings), OptimizerConfig(), Objective(loss or IpoConfig()))


def count_tokens(samples):
    return Objective(IpoConfig()).count(samples)


def generate(policy, requests, **settings):
    with closing(Compute()) as compute:
        engine = LocalEngine(policy, LocalInferenceConfig(**settings), compute)
        return asyncio.run(gather(map(engine.generate, requests)))


def make_requests(temperature=1.0, vocabulary=12, lengths=(9, 14, 120), group_size=4, max_tokens=9):
    """Groups whose prompts share their start and hold an EOS."""
    draw = random.Random(0)
    prompts = [(BOS, 5, EOS, 6, *draw.choices(range(3, vocabulary), k=length - 4)) for length in lengths]
    return [
        Request(prompt, max_tokens, temperature, seed=100 * group + member)
        for group, prompt in enumerate(prompts)
        for member in range(group_size)
    ]


def make_samples(policy, requests):
    samples = []
    for index, (request, done) in enumerate(zip(requests, generate(policy, requests), strict=True)):
        streams = {"advantages": [index % 4 - 1.5] * len(done.ids), "weights": {"rl": [1.0] * len(done.ids)}}
        samples.append(
            Sample(request.prompt, done.ids, done.logprobs, request.temperature, kept=done.kept, **streams)
        )
    return samples


def reference_logprobs(module, prompt, completion, temperature=1.0):
    """One sequence through the stock model."""
    ids = torch.tensor([[*prompt, *completion]])
    logits = module(ids, attention_mask=torch.ones_like(ids)).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]


CONFIG = """
name = "tiny"
model = "{model}"
steps = 4
groups_per_step = 3
group_size = 4
sampling = {{ max_tokens = 6 }}
optimizer = {{ lr = 1e-2 }}

[[envs]]
name = "letters"
data = "train.jsonl"
eval_data = "test.jsonl"
rewards = ["rewards.py:letters"]
"""
REWARDS = """
def letters(completions, **kwargs):
    return [sum(c.isascii() and c.isalpha() for c in text) / 6 for text in completions]
"""


def write_project(folder, model):
    for name, numbers in [("train", range(7)), ("test", range(7, 11))]:
        rows = [json.dumps({"prompt": f"Say {n}", "answer": str(n)}) for n in numbers]
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "config.toml").write_text(CONFIG.format(model=model))


def use_reward(source):
    """Replace the project's reward by a function `letters` with this source."""
    Path("rewards.py").write_text(source)


def cli(*arguments, **options):
    command = [sys.executable, "-P", "-m", "skerry", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def wait_for(condition, seconds=60, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def marked_processes(marker):
    """Live processes that inherited TEST_MARKER=marker."""
    found = []
    for process in psutil.process_iter(["environ", "status"]):
        is_ours = (process.info["environ"] or {}).get("TEST_MARKER") == marker
        found += [process] if is_ours and process.info["status"] != psutil.STATUS_ZOMBIE else []
    return found
