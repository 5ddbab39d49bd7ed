import asyncio
import json
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

import pytest
from prefect import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from programs import Programs, find_tool


@pytest.fixture(scope="session")
def infra():
    return Path(__file__).parents[2] / "infra"


@pytest.fixture(scope="session")
def template(infra):
    return lambda kind: json.loads((infra / "pools" / f"{kind}.json").read_text())


@pytest.fixture(scope="session")
def tool():
    return find_tool


@pytest.fixture
def programs(tmp_path):
    with ExitStack() as stack:
        yield Programs(tmp_path, stack)


@pytest.fixture(scope="module")
def shared_programs(tmp_path_factory):
    with ExitStack() as stack:
        yield Programs(tmp_path_factory.mktemp("programs"), stack)


@pytest.fixture
def submit(prefect, template):
    """Makes a pool of that type on the real server, and a run that is due on it."""

    def create(kind, variables):
        name = f"{kind}-{uuid4().hex[:8]}"
        prefect.create_work_pool(WorkPoolCreate(name=name, type=kind, base_job_template=template(kind)))
        flow_id = prefect.create_flow_from_name(name)
        deployment = prefect.create_deployment(
            flow_id, "default", work_pool_name=name, entrypoint="job.main", pull_steps=[]
        )
        run = prefect.create_flow_run_from_deployment(deployment, job_variables=variables)
        return prefect.read_work_pool(name), run

    return create


@pytest.fixture
def render(submit):
    """The configuration that a worker of that class makes for a run with these job variables."""

    def configure(worker, **variables):
        pool, run = submit(worker.type, variables)

        async def resolve():
            async with get_client() as client:
                return await worker.job_configuration.resolve_for_flow_run(
                    run, client=client, work_pool=pool, worker_name="test"
                )

        return asyncio.run(resolve())

    return configure
