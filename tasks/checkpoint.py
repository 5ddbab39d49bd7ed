"""Saving all state."""

from prefect import task

from skerry.run.run import Run
from skerry.tasks.policies import HOURS, NEVER_CACHED, retried
from skerry.tasks.references import PolicyRef


@task(
    task_run_name="checkpoint-{policy.step}", timeout_seconds=3 * HOURS, **retried(1, 5, 20), **NEVER_CACHED
)
def checkpoint(run: Run, policy: PolicyRef) -> None:
    run.runtime.call(run.save)
