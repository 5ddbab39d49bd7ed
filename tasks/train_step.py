"""Updating the weights."""

from prefect import get_run_logger, task

from skerry.records import StepRecord
from skerry.run.run import Pending, Run
from skerry.tasks.policies import HOURS, NEVER_CACHED, retried


@task(task_run_name="train-step-{batch.step}", timeout_seconds=12 * HOURS, **retried(1, 5), **NEVER_CACHED)
def train_step(run: Run, batch: Pending) -> StepRecord:
    record = run.runtime.wait(run.train(batch.step))
    get_run_logger().info("reward %s, mismatch_kl %s", record.reward, record.mismatch_kl)
    return record
