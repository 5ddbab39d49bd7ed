"""Deciding which groups are trained on."""

from prefect import task

from skerry.run.run import Pending, Run
from skerry.tasks.policies import MINUTES, NEVER_CACHED
from skerry.tasks.references import RolloutsRef


# No retries: they would hand the step refill and retry slots that it does not have.
@task(task_run_name="filter-groups-{pending.step}", timeout_seconds=10 * MINUTES, retries=0, **NEVER_CACHED)
def filter_groups(run: Run, pending: Pending, rollouts: list[RolloutsRef]) -> Pending:
    run.runtime.wait(run.rollouts.filter_or_wind_up())
    return run.pending()
