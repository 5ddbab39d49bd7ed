"""Handing new weights to the sampler, and the final ones to the user."""

from prefect import task

from skerry.records import StepRecord
from skerry.run.run import Run
from skerry.tasks.policies import HOURS, NEVER_CACHED, retried
from skerry.tasks.references import PolicyRef


@task(
    task_run_name="publish-weights-{update.step}",
    timeout_seconds=3 * HOURS,
    **retried(1, 5),
    **NEVER_CACHED,
)
def publish_weights(run: Run, update: StepRecord) -> PolicyRef:
    run.runtime.wait(run.publish())
    return PolicyRef(update.step, update.policy_version)


@task(task_run_name="export-model", timeout_seconds=3 * HOURS, **retried(1, 5, 20), **NEVER_CACHED)
def export_model(run: Run, policy: PolicyRef) -> None:
    run.runtime.call(run.export)
