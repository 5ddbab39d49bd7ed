"""Times sampler and trainer alone on a randomly initialised model, beside a plain transformers loop.

It needs only torch, transformers and pydantic, downloads nothing, and runs on any device:
    PYTHONPATH=. python benchmarks/engine.py --size 1.5B --groups 32 --prompt-tokens 512 --max-tokens 256
"""

import argparse
import asyncio
import gc
import random
import time
from contextlib import closing
from statistics import median

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from skerry.algorithms.objective import Objective
from skerry.concurrency import gather
from skerry.config.inference import LocalInferenceConfig
from skerry.config.learning import IpoConfig
from skerry.config.schema import OptimizerConfig, TrainerConfig
from skerry.episodes import Episode, Request, Sample
from skerry.inference.compute import Compute
from skerry.inference.local import LocalEngine
from skerry.model.policy import Policy, choose_device
from skerry.trainer.trainer import Trainer

# Qwen2.5's shapes: layers, width, MLP width and heads.
SIZES = {"0.5B": (24, 896, 4864, 14), "1.5B": (28, 1536, 8960, 12), "tiny": (2, 64, 128, 4)}
VOCABULARY = 151936
LR = 1e-6


def random_model(size, device, dtype):
    layers, width, inner, heads = SIZES[size]
    shape = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads}
    config = Qwen2Config(
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        **shape,
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def prompts_of(step, options):
    """Of lengths from half to one and a half times the mean, and with nothing in common."""
    draw, mean = random.Random(step), options.prompt_tokens
    lengths = [draw.randint(mean // 2, mean * 3 // 2) for _ in range(options.groups)]
    return [tuple(draw.choices(range(1, VOCABULARY), k=length)) for length in lengths]


def now(device):
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_flops(device, dtype):
    """Of a large matrix product, at its best of several."""
    size = 8192 if device.type == "cuda" else 2048
    matrix, seconds = torch.randn(size, size, device=device, dtype=dtype), []
    for _ in range(8):
        began = now(device)
        matrix @ matrix
        seconds.append(now(device) - began)
    return 2 * size**3 / min(seconds)


async def skerry_steps(options, device, dtype):
    """Yields each step's seconds of sampling and of training, and its update."""
    config = TrainerConfig(micro_batch_tokens=options.micro_batch_tokens)
    policy, objective = Policy(random_model(options.size, device, dtype), frozenset()), Objective(IpoConfig())
    trainer = Trainer(policy, config, OptimizerConfig(), objective)
    with closing(Compute()) as compute:
        engine = LocalEngine(policy, LocalInferenceConfig(), compute)
        for step in range(options.steps + 1):
            prompts = [prompt for prompt in prompts_of(step, options) for _ in range(options.group_size)]
            requests = [Request(prompt, options.max_tokens, 1.0, seed) for seed, prompt in enumerate(prompts)]
            began = now(device)
            completions = await gather(map(engine.generate, requests))
            sampled = now(device)
            samples = [Sample(p, c.ids, c.logprobs, 1.0) for p, c in zip(prompts, completions, strict=True)]
            for index, sample in enumerate(samples):
                Episode([sample], "", truncated=True).credit(index % 2 - 0.5)
            update = await compute.run(trainer.step, samples, objective.count(samples), LR)
            yield sampled - began, now(device) - sampled, update


def plain_steps(options, device, dtype):
    """`generate`, then padded passes over a group at a time, with float32 weights under autocast."""
    model, length = random_model(options.size, device, torch.float32), options.max_tokens
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)
    sampling = {
        "do_sample": True,
        "top_k": 0,
        "max_new_tokens": length,
        "pad_token_id": 0,
        "eos_token_id": None,
    }
    advantages = torch.arange(options.group_size, device=device)[:, None] % 2 - 0.5
    for step in range(options.steps + 1):
        prompts = [prompt for prompt in prompts_of(step, options) for _ in range(options.group_size)]
        width = max(map(len, prompts))
        padded = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.nn.functional.pad(padded != 0, (0, length), value=True).long()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            began = now(device)
            sequences = model.generate(padded, attention_mask=mask[:, :width], **sampling)
            sampled = now(device)
        for ids, seen in zip(
            sequences.split(options.group_size), mask.split(options.group_size), strict=True
        ):
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                logits = model(ids, seen, use_cache=False, logits_to_keep=length + 1).logits[:, :-1]
            logprobs = logits.float().log_softmax(-1).gather(2, ids[:, width:, None])[..., 0]
            (-(advantages * logprobs).mean() / options.groups).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield sampled - began, now(device) - sampled


def report(name, steps, options):
    """The first step is a warm-up. Returns the median step's seconds."""
    tokens = options.groups * options.group_size * options.max_tokens
    sampling, training = (median(step[index] for step in steps[1:]) for index in (0, 1))
    print(f"{name}: {tokens / sampling:,.0f} tokens/s sampled, {tokens / training:,.0f} trained")
    print(f"  a step: {sampling:.2f} s + {training:.2f} s")
    return median(step[0] + step[1] for step in steps[1:])


def training_flops(update, size):
    """Three times a forward pass's products over distinct tokens, without attention's scores."""
    layers, width, inner, heads = SIZES[size]
    body = layers * width * (2 * width + 4 * width // heads + 3 * inner)
    return 6 * (
        body * update.metrics["forward_tokens"] + width * VOCABULARY * update.metrics["trained_tokens"]
    )


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="0.5B")
    for name, default in {
        "groups": 2,
        "group-size": 8,
        "prompt-tokens": 96,
        "max-tokens": 16,
        "steps": 3,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--micro-batch-tokens", type=int)
    parser.add_argument(
        "--peak-tflops", type=float, help="the device's; by default a large product's is measured"
    )
    options = parser.parse_args()
    device, dtype = choose_device(TrainerConfig())
    peak = options.peak_tflops * 1e12 if options.peak_tflops else peak_flops(device, dtype)
    print(f"{options.size} in {dtype} on {device}, with a peak of {peak / 1e12:.3g} TFLOP/s")

    steps = [step async for step in skerry_steps(options, device, dtype)]
    ours = report("skerry", steps, options)
    share = median(training_flops(update, options.size) / seconds for _, seconds, update in steps[1:]) / peak
    print(f"  {share:.0%} of the peak in training; mismatch_kl {max(u.mismatch_kl for *_, u in steps):.1e}")
    gc.collect()
    plain = report("plain loop", list(plain_steps(options, device, dtype)), options)
    print(f"{plain / ours:.2f} times as fast")


if __name__ == "__main__":
    asyncio.run(main())
