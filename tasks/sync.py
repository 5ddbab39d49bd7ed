"""Exchanging weight changes: an island's side, and the syncer's."""

from prefect import task

from skerry.records import StepRecord
from skerry.run.run import Run
from skerry.store.islands_status import RoundSummary, summarize
from skerry.sync.islands_run import IslandsRun
from skerry.tasks.policies import HOURS, NEVER_CACHED, retried


# islands.wait_minutes is its time limit.
@task(task_run_name="sync-weights-{update.step}", **retried(2, 10, 30), **NEVER_CACHED)
def sync_weights(run: Run, update: StepRecord) -> StepRecord:
    return run.runtime.wait(run.sync())


@task(task_run_name="start-islands", timeout_seconds=12 * HOURS, **retried(2, 10, 30), **NEVER_CACHED)
def start_islands(run: IslandsRun) -> None:
    run.start()


@task(task_run_name="merge-round-{number}", timeout_seconds=12 * HOURS, **retried(2, 10, 30), **NEVER_CACHED)
def merge_round(run: IslandsRun, number: int) -> RoundSummary | None:
    """None if a push turned out to be invalid."""
    return summarize(merged) if (merged := run.merge()) else None


@task(task_run_name="export-global-model", timeout_seconds=3 * HOURS, **retried(1, 5, 20), **NEVER_CACHED)
def export_global_model(run: IslandsRun) -> None:
    run.export()
