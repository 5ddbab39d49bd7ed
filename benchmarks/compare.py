"""Runs skerry and TRL in turn on the same workloads and prints the ratios. Use an idle machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
RECIPES = HERE.parent / "configs"
MAX_TOKENS = {"prompt-heavy": 32, "decode-heavy": 128}
WORKLOADS = ["quickstart", *MAX_TOKENS]
STEP_WORKLOAD = """
name = "quickstart"
model = "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = {steps}
groups_per_step = 4
group_size = 8
sampling = {{ max_tokens = {max_tokens} }}
optimizer = {{ lr = 1e-6 }}

[[envs]]
name = "gsm8k"
data = "{data}"
prompt_column = "question"
shuffle = false
rewards = ["{here}/digits.py:digit_share"]
"""


def config_text(workload, options):
    if workload == "quickstart":
        return (RECIPES / "quickstart.toml").read_text().replace('"data/', f'"{RECIPES}/data/')
    data = options.gsm8k.resolve()
    return STEP_WORKLOAD.format(steps=options.steps, max_tokens=MAX_TOKENS[workload], data=data, here=HERE)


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


def compare(workload, options):
    config = config_text(workload, options)
    runs = {"skerry": []} | {f"TRL, micro-batch {size}": [] for size in options.trl_micro_batch}
    for _ in range(options.repeats):
        runs["skerry"].append(run_skerry(config))
        for size in options.trl_micro_batch:
            runs[f"TRL, micro-batch {size}"].append(run_trl(config, size))
    medians = {name: {key: median(run[key] for run in rs) for key in rs[0]} for name, rs in runs.items()}
    print(f"\n{workload:22}" + "".join(f"{key:>11}" for key in medians["skerry"]))
    for name, figures in medians.items():
        print(f"{name:22}" + "".join(f"{value:11.2f}" for value in figures.values()))
    key = "command s" if workload == "quickstart" else "step s"
    ours = medians.pop("skerry")
    best = min(medians.values(), key=lambda figures: figures[key])
    memory = ours["peak GB"] / best["peak GB"]
    print(f"{best[key] / ours[key]:.2f} times as fast by {key}, in {memory:.0%} of the memory", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl, for the two step workloads")
    parser.add_argument("--steps", type=int, default=3, help="steps in a run of a step workload")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--trl-micro-batch", type=int, nargs="+", default=[8, 16, 32], help="the best one counts"
    )
    options = parser.parse_args()
    if not options.gsm8k and options.workloads != ["quickstart"]:
        parser.error("the step workloads need --gsm8k")
    print(", ".join(f"{name} {version(name)}" for name in ["torch", "transformers", "trl"]))
    for workload in options.workloads:
        compare(workload, options)


if __name__ == "__main__":
    main()
