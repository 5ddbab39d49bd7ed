"""Times steps at policy age 0 and 1, with vLLM and the trainer on a core each. Use an idle Linux machine."""

import argparse
import os
import shlex
import tempfile
import tomllib
from pathlib import Path
from statistics import median

from workloads import WORKLOADS

import skerry


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--vllm", default="vllm", help="the executable")
    parser.add_argument("--steps", type=int, default=7)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    ours, theirs, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {ours})
    scratch = tempfile.TemporaryDirectory()
    text = WORKLOADS["prompt-heavy"].config(options.gsm8k, options.steps, scratch.name)
    config, seconds = tomllib.loads(text), []
    for age in (0, 1):
        with tempfile.TemporaryDirectory() as store:
            pinned = Path(store, "vllm")
            pinned.write_text(f'#!/bin/sh\nexec taskset -c {theirs} {shlex.quote(options.vllm)} "$@"\n')
            pinned.chmod(0o755)
            inference = {"type": "vllm", "executable": pinned}
            status = skerry.train(config, {"store": store, "inference": inference, "max_policy_age": age})
        steps = status.steps[1:-1]  # the first fills the pipeline, and the last has nothing beside it
        seconds.append(sum(step.seconds for step in steps) / len(steps))
        parts = [median(step.metrics[f"{part}_seconds"] for step in steps) for part in ("rollout", "train")]
        print(
            "age {}: {:.1f} s a step; waiting for rollouts {:.1f}, training {:.1f}".format(
                age, seconds[-1], *parts
            )
        )
    print(f"{seconds[0] / seconds[1]:.2f} times the steps an hour")


if __name__ == "__main__":
    main()
