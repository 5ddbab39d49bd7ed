"""What the property tests share: the same examples each time, and nothing left in the working directory."""

import os
from pathlib import Path

from hypothesis import HealthCheck, settings
from hypothesis.configuration import set_hypothesis_home_dir

set_hypothesis_home_dir(Path(os.environ["SKERRY_HOME"]).with_name("hypothesis"))


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def config_values(envs=({},), **settings):
    """A config that names nothing on this machine."""
    envs = [{"name": f"e{n}", "data": "t.csv", "rewards": ["similarity"]} | env for n, env in enumerate(envs)]
    return {"name": "run", "model": "m", "steps": 4, "sampling": {"max_tokens": 6}, "envs": envs} | settings
