"""Connecting the envs' frozen clients, starting the sampler and loading the model."""

from prefect import task

from skerry.run.run import Run
from skerry.tasks.policies import HOURS, NEVER_CACHED, retried
from skerry.tasks.references import PolicyRef


# The time limit leaves room for the longest placement.wait_minutes.
@task(task_run_name="connect-clients", timeout_seconds=48 * HOURS, **retried(2, 10, 30), **NEVER_CACHED)
def connect_clients(run: Run) -> PolicyRef:
    run.runtime.wait(run.connect())
    return PolicyRef(run.step, run.placement.version)
