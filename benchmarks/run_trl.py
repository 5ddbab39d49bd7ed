"""Trains a skerry config's workload with TRL at its fastest CPU settings, and writes what it measured.

Usage: run_trl.py CONFIG MICRO_BATCH RESULT_FILE
"""

import json
import sys
import time
import tomllib
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import torch
from datasets import Dataset
from digits import digit_share
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from skerry.rewards import similarity


class Clock(TrainerCallback):
    def __init__(self):
        self.ticks = []

    def on_train_begin(self, *args, **kwargs):
        self.ticks.append(time.perf_counter())

    on_step_end = on_train_begin


def read_rows(path, column):
    rows = map(json.loads, Path(path).read_text().splitlines())
    return [{"prompt": [{"role": "user", "content": row[column]}], "answer": row["answer"]} for row in rows]


def evaluate(model, tokenizer, rows, reward, max_tokens):
    prompts = tokenizer.apply_chat_template(
        [row["prompt"] for row in rows], add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    output = model.eval().generate(**prompts, max_new_tokens=max_tokens, do_sample=False, use_cache=True)
    texts = tokenizer.batch_decode(output[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)
    return fmean(reward(completions=texts, answer=[row["answer"] for row in rows]))


def main(config_file, micro_batch, result_file):
    config = tomllib.loads(Path(config_file).read_text())
    (env,) = config["envs"]
    column, max_tokens = env.get("prompt_column", "prompt"), config["sampling"]["max_tokens"]
    reward = similarity if env["rewards"] == ["similarity"] else digit_share
    batch = config["groups_per_step"] * config["group_size"]
    model = AutoModelForCausalLM.from_pretrained(config["model"], dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(config["model"], padding_side="left")
    clock = Clock()
    rank = config.get("lora", {}).get("rank")
    trainer = GRPOTrainer(
        model,
        reward_funcs=reward,
        processing_class=tokenizer,
        train_dataset=Dataset.from_list(read_rows(env["data"], column)),
        callbacks=[clock],
        peft_config=rank
        and LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"),
        args=GRPOConfig(
            output_dir="trl",
            seed=config["seed"],
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=int(micro_batch),
            gradient_accumulation_steps=batch // int(micro_batch),
            num_generations=config["group_size"],
            max_completion_length=max_tokens,
            max_steps=config["steps"],
            learning_rate=config["optimizer"]["lr"],
            lr_scheduler_type="constant",
            shuffle_dataset=env.get("shuffle", True),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        ),
    )
    held_out = read_rows(env["eval_data"], column) if "eval_data" in env else []
    evals = [evaluate(model, tokenizer, held_out, reward, max_tokens)] if held_out else []
    trainer.train()
    evals += [evaluate(model, tokenizer, held_out, reward, max_tokens)] if held_out else []
    trainer.save_model()
    generated = [log["completions/mean_length"] * batch for log in trainer.state.log_history[:-1]]
    steps = [
        {"seconds": end - start, "completion_tokens": tokens, "metrics": {"trained_tokens": tokens}}
        for (start, end), tokens in zip(pairwise(clock.ticks), generated, strict=True)
    ]
    Path(result_file).write_text(json.dumps({"steps": steps, "evals": [{"reward": r} for r in evals]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
