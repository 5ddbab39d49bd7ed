"""Times the commands that should be quick, on small and large inputs. Use an idle machine."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from skerry.records import StepRecord
from skerry.store.run_store import Attempt, RunInfo, RunStore

REPEATS = 3


def report(label, *arguments, repeats=REPEATS):
    seconds, peak = [], 0
    for _ in range(repeats):
        began = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "skerry", *map(str, arguments)], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, arguments
        seconds.append(time.perf_counter() - began)
        peak = max(peak, usage.ru_maxrss)
    print(f"{label:36}{median(seconds):7.2f} s{peak / 1e3:7.0f} MB", flush=True)


def run_of(steps, folder):
    """Its records have as many metrics as the quickstart's."""
    store = RunStore(folder / f"run-{steps}")
    store.write_info(RunInfo())
    store.write_attempt(Attempt(number=1))
    figures = {"reward": 0.5, "seconds": 3, "completion_tokens": 200, "mismatch_kl": 0}
    metrics = {f"envs/words/metric_{number}": number / 7 for number in range(20)}
    for step in range(1, steps + 1):
        store.history.write_step(StepRecord(step=step, policy_version=step, metrics=metrics, **figures))
    store.history.compact(steps)
    return store.root


def file_of(rows, folder):
    with (file := folder / f"{rows}.jsonl").open("w") as lines:
        for number in range(rows):
            print(
                json.dumps({"prompt": f"Reverse the digits of {number}", "answer": str(number)[::-1]}),
                file=lines,
            )
    return file


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        report("--help", "--help")
        for steps in (30, 1000, 10_000):
            report(f"status, {steps:,} steps", "status", run_of(steps, folder))
        report("check quickstart", "check", "quickstart")
        for rows in (100_000, 1_000_000):
            report(
                f"check, {rows:,} rows",
                "check",
                "quickstart",
                f"--set=envs.0.data={file_of(rows, folder)}",
                repeats=1,
            )


if __name__ == "__main__":
    main()
