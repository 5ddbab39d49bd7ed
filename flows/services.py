"""The long-lived flows that hold GPUs. A driver starts them, calls them over HTTP and ends them."""

import contextvars
import time

from prefect import flow, get_run_logger
from prefect.client.schemas.objects import State
from prefect.states import Completed, Crashed

from skerry.errors import UserError
from skerry.jobs.process import ProcessJob
from skerry.processes import python_command
from skerry.terminal import printable


@flow(persist_result=False, retries=0)
def inference(assignment: str) -> State:
    """Sample for one run, on vLLM or the local engine. Its driver starts this.

    Args:
        assignment: The file in the run's store that says what to serve.
    """
    return _serve(assignment)


@flow(persist_result=False, retries=0)
def trainer(assignment: str) -> State:
    """Be one node of a run's trainer; in a colocated run, also its sampler. Its driver starts this.

    Args:
        assignment: The file in the run's store that says what to train.
    """
    return _serve(assignment)


def _serve(assignment: str) -> State:
    logger, context = get_run_logger(), contextvars.copy_context()
    job = ProcessJob(
        python_command("skerry.services.main", assignment),
        lambda line: context.run(logger.info, printable(line)),
    )
    try:
        while not (state := job.state()).has_ended:
            time.sleep(0.25)
    finally:
        job.stop()
    if state.phase == "failed":
        raise UserError(state.detail)
    return Completed() if state.phase == "finished" else Crashed(message=state.detail)
