"""Times prompt-heavy steps in one process and on work pools. Use an idle machine.

It needs a Prefect server with `skerry deploy` done, a worker on each pool, and SKERRY_STORE on S3.
"""

import argparse
import tempfile
import tomllib
from pathlib import Path
from statistics import median
from uuid import uuid4

from prefect.deployments import run_deployment
from workloads import WORKLOADS

import skerry
from skerry.config.load import load_config
from skerry.config.remote import upload_config
from skerry.store.run_store import RunStore
from skerry.store.status import read_status


def embedded(config):
    with tempfile.TemporaryDirectory() as store:
        return skerry.train(config, {"store": store})


def on_pools(config):
    settings = load_config(config, {"name": f"dispatch-{uuid4().hex[:8]}"})
    state = run_deployment("train/default", parameters={"config": upload_config(settings)}).state
    assert state.is_completed(), state.message
    store = RunStore(f"{settings.store}/{settings.name}")
    status = read_status(store)
    store.root.remove()
    return status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    scratch = tempfile.TemporaryDirectory()
    text = WORKLOADS["prompt-heavy"].config(options.gsm8k, options.steps, scratch.name)
    config = tomllib.loads(text) | {"inference": {"type": "local"}}
    seconds = []
    for run in (embedded, on_pools):
        steps = run(config).steps
        seconds.append([step.seconds - step.metrics["publish_seconds"] for step in steps])
        publish = [
            median(step.metrics.get(f"publish_{x}", 0) for step in steps) for x in ("seconds", "bytes")
        ]
        print(f"{run.__name__}: {median(seconds[-1]):.2f} s a step {[round(s, 1) for s in seconds[-1]]}")
        print(f"  and a publish of {publish[0]:.2f} s and {publish[1] / 1e6:.0f} MB")
    print(f"dispatch adds {median(b / a for a, b in zip(*seconds, strict=True)) - 1:.1%}, step for step")


if __name__ == "__main__":
    main()
