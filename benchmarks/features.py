"""Times a few steps of each kind of training with SmolLM2-135M, and what a run does beside its steps.

Use an idle machine. For each task of the flow it prints the median of Prefect's own timings. It needs a
Prefect server, such as that of `skerry ui`, in PREFECT_API_URL. `--through deployment` also needs a worker
on skerry-cpu, and a store on S3.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from statistics import median
from uuid import uuid4

from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.deployments import run_deployment

import skerry
from skerry.config.load import load_config
from skerry.config.remote import upload_config
from skerry.storage.location import Location

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
FEATURES = {
    "grpo": ["quickstart"],
    "lora": ["lora"],
    "sft": ["sft"],
    "distillation": ["opd", f"envs.0.algorithm.teacher.model={LARGER}"],
    "critic": ["sao"],
    "multi-turn": ["guess"],
}


def deployment(recipe, settings):
    config = upload_config(load_config(recipe, [*settings, "placement.type=embedded"]))
    state = run_deployment("train/default", parameters={"config": config}, poll_interval=0.5).state
    assert state.is_completed(), state.message


def cli(recipe, settings):
    flags = [f"--set={setting}" for setting in settings]
    subprocess.run([sys.executable, "-m", "skerry", "train", recipe, *flags], check=True, capture_output=True)


INTERFACES = {"python": skerry.train, "cli": cli, "deployment": deployment}


def task_seconds():
    """Of the newest flow run that has completed, by the task's name without its numbers."""
    time.sleep(3)  # the server records tasks from events
    with get_client(sync_client=True) as client:
        completed = FlowRunFilter(state={"type": {"any_": ["COMPLETED"]}})
        (run,) = client.read_flow_runs(flow_run_filter=completed, sort="START_TIME_DESC", limit=1)
        tasks = client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run.id]}))
    seconds = defaultdict(list)
    for task in sorted(tasks, key=lambda task: task.start_time):
        seconds[re.sub(r"-\d+", "", task.name)].append(task.total_run_time.total_seconds())
    return {name: median(values) for name, values in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=["python"])
    parser.add_argument("--store", help="such as s3://bucket/runs; by default a temporary folder")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    for feature in options.features:
        for interface in options.through:
            with tempfile.TemporaryDirectory() as folder:
                store, name = options.store or folder, f"{feature}-{uuid4().hex[:8]}"
                recipe, *settings = FEATURES[feature]
                settings += [f"store={store}", f"name={name}", f"steps={options.steps}"]
                began = time.perf_counter()
                INTERFACES[interface](recipe, settings)
                print(f"{feature} through {interface}: {time.perf_counter() - began:.1f} s in all")
                print("  " + ", ".join(f"{task} {s:.2f}" for task, s in task_seconds().items()), flush=True)
                (Location(store) / name).remove()


if __name__ == "__main__":
    main()
