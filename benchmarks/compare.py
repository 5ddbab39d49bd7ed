"""Runs skerry and TRL in turn on the same workloads and prints the ratios. Use an idle machine."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import tomllib
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median

from workloads import HERE, WORKLOADS, quickstart_config


def measure(config, command, read_result):
    """Run one command in an empty folder. Peak memory is that of its largest process."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        Path(folder, "config.toml").write_text(config)
        quiet = {
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "SKERRY_HOME": f"{folder}/home",
            "SKERRY_TRAINER__DEVICE": "cpu",
        }
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, env=os.environ | quiet, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()}")
        result = json.loads(read_result(folder))
    steps = result["steps"]
    return {
        "command s": seconds,
        "step s": median(step["seconds"] for step in steps),
        "peak GB": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9,
        "generated": sum(step["completion_tokens"] for step in steps),
        "trained": sum(step["metrics"].get("trained_tokens", 0) for step in steps),
    } | ({"held-out": result["evals"][-1]["reward"]} if result["evals"] else {})


def run_skerry(config):
    skerry = [sys.executable, "-m", "skerry"]
    status = [*skerry, "status", "runs/quickstart", "--json"]
    return measure(
        config, [*skerry, "train", "config.toml"], lambda at: subprocess.check_output(status, cwd=at)
    )


def run_trl(config, micro_batch):
    command = [sys.executable, HERE / "run_trl.py", "config.toml", str(micro_batch), "result.json"]
    return measure(config, command, lambda at: Path(at, "result.json").read_text())


def best_micro_batch(config, sizes):
    """The one with which TRL's first step is fastest."""
    settings = tomllib.loads(config)
    sizes = {min(size, settings["groups_per_step"] * settings["group_size"]) for size in sizes}
    if len(sizes) == 1:
        return sizes.pop()
    trial = re.sub(r"(?m)^eval_data = .*", "", re.sub(r"(?m)^steps = .*", "steps = 1", config))
    seconds = {size: round(run_trl(trial, size)["step s"], 1) for size in sorted(sizes)}
    print(f"TRL's first step by micro-batch: {seconds}")
    return min(seconds, key=seconds.get)


def show(name, figures):
    print(f"{name:18}" + "  ".join(f"{key} {value:.5g}" for key, value in figures.items()), flush=True)


def compare(config, key, options):
    runners = {"skerry": run_skerry}
    if options.trl_micro_batch:
        size = best_micro_batch(config, options.trl_micro_batch)
        runners[f"TRL at {size}"] = partial(run_trl, micro_batch=size)
    runs = {name: [] for name in runners}
    for seed in range(options.repeats):
        for name, run in runners.items():
            runs[name].append(run(f"seed = {seed}\n{config}"))
            show(f"{name}, seed {seed}", runs[name][-1])
    medians = [{column: median(run[column] for run in rs) for column in rs[0]} for rs in runs.values()]
    for name, figures in zip(runs, medians, strict=True):
        show(name, figures)
    if options.trl_micro_batch:
        ours, theirs = medians
        memory = ours["peak GB"] / theirs["peak GB"]
        print(f"{theirs[key] / ours[key]:.2f} times as fast by {key}, in {memory:.0%} of the memory")


def main():
    names = ["quickstart", *WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl, for all but the quickstart")
    parser.add_argument("--steps", type=int, default=3, help="steps in a run, but for the quickstart")
    parser.add_argument("--repeats", type=int, default=3, help="runs, each with a seed of its own")
    parser.add_argument(
        "--trl-micro-batch",
        type=int,
        nargs="*",
        default=[8, 16, 32],
        help="the best of these counts; with none, skerry runs alone",
    )
    options = parser.parse_args()
    if not options.gsm8k and options.workloads != ["quickstart"]:
        parser.error("the step workloads need --gsm8k")
    print(", ".join(f"{name} {version(name)}" for name in ["torch", "transformers", "trl"]))
    for name in options.workloads:
        print(f"\n{name}", flush=True)
        if name == "quickstart":
            compare(quickstart_config(), "command s", options)
            continue
        with tempfile.TemporaryDirectory() as folder:
            compare(WORKLOADS[name].config(options.gsm8k, options.steps, folder), "step s", options)


if __name__ == "__main__":
    main()
