"""The main of a trial's or an island's process, where there are no workers: `subflow FLOW_RUN_ID`."""

import sys
from collections.abc import Callable
from uuid import UUID

from skerry.flows.launch import launch
from skerry.jobs.process import reported_to_parent


def _prepare() -> Callable[[], object]:
    from prefect import get_client
    from prefect.flow_engine import run_flow

    from skerry.flows.train import train

    with get_client(sync_client=True) as client:
        flow_run = client.read_flow_run(UUID(sys.argv[1]))
    return lambda: run_flow(train, flow_run)


if __name__ == "__main__":
    with reported_to_parent():
        launch(_prepare)
