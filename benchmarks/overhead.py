"""What Prefect, MLflow and the store cost in a prompt-heavy step. Use an idle Linux machine.

Two timed runs differ by more than that, so it adds up processor time instead: all that the driver spends
outside torch's threads, all that the embedded Prefect server spends, and the wait for the store's writes.
Each second counts in full, although some of them lie beside torch's.
"""

import argparse
import tempfile
import threading
import time
import tomllib
from collections import Counter
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import psutil
from workloads import WORKLOADS

import skerry
from skerry.libraries import configure_libraries

waited = Counter()


def timed(function):
    def call(*arguments):
        began = time.perf_counter()
        function(*arguments)
        waited["store"] += time.perf_counter() - began

    return call


def spent():
    """Seconds so far, by whom."""
    driver, names = psutil.Process(), {thread.native_id: thread.name for thread in threading.enumerate()}
    seconds = Counter({"driver": sum(driver.cpu_times()[:2])}) + waited
    for thread in driver.threads():
        name, used = names.get(thread.id), thread.user_time + thread.system_time
        if name is None or name.startswith("skerry-compute"):  # OpenMP's threads are not Python's
            seconds["driver"] -= used
    for child in driver.children():
        if "skerry.flows.server" in " ".join(child.cmdline()):
            seconds["Prefect's server"] += sum(child.cpu_times()[:2])
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    configure_libraries()
    from skerry.run.run import Run
    from skerry.store.history import History

    readings, end_step = [], Run.end_step
    History.write_rollouts, History.write_step = timed(History.write_rollouts), timed(History.write_step)
    Run.end_step = lambda run: (end_step(run), readings.append(spent()))[0]
    with tempfile.TemporaryDirectory() as folder:
        config = tomllib.loads(WORKLOADS["prompt-heavy"].config(options.gsm8k, options.steps, folder))
        steps = skerry.train(config, {"store": folder}).steps[1:]
    step = fmean(record.seconds for record in steps)
    costs = {name: fmean(b[name] - a[name] for a, b in pairwise(readings)) for name in readings[-1]}
    print(", ".join(f"{name} {seconds:.3f} s" for name, seconds in costs.items()))
    print(f"{sum(costs.values()) / step:.2%} of a step of {step:.2f} s")


if __name__ == "__main__":
    main()
