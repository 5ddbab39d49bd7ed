"""Sampling and scoring one env's groups."""

from prefect import task

from skerry.run.run import Pending, Run
from skerry.tasks.policies import HOURS, NEVER_CACHED, retried
from skerry.tasks.references import PolicyRef, RolloutsRef


@task(
    task_run_name="generate-rollouts-{env}-{pending.step}",
    timeout_seconds=12 * HOURS,
    **retried(2, 10, 30),
    **NEVER_CACHED,
)
def generate_rollouts(run: Run, policy: PolicyRef, pending: Pending, env: str) -> RolloutsRef:
    return RolloutsRef(len(run.runtime.wait(run.rollouts.generate(env, run.engine))))
