import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

import pytest
from prefect import get_client
from prefect.client.schemas.actions import WorkPoolCreate

from skerry.processes import Child


@pytest.fixture(scope="session")
def infra():
    return Path(__file__).parents[2] / "infra"


@pytest.fixture(scope="session")
def template(infra):
    return lambda kind: json.loads((infra / "pools" / f"{kind}.json").read_text())


@pytest.fixture(scope="session")
def tool():
    """CI sets TEST_SERVERS, so it can never skip these tests."""

    def find(name):
        installed = os.environ.get("TEST_SERVERS")
        folders = [installed, str(Path(sys.executable).parent), os.environ["PATH"]]
        found = shutil.which(name, path=os.pathsep.join(filter(None, folders)))
        if not (found or installed):
            pytest.skip(f"no {name}: run infra/install-test-servers.sh DIR and set TEST_SERVERS=DIR/bin")
        assert found, f"{name} is neither in {installed} nor on PATH"
        return found

    return find


class Programs:
    """Runs programs with only the environment given, so none finds a real cluster, profile or proxy."""

    def __init__(self, folder, stack):
        self.folder, self._stack, self._children, self._ports = folder, stack, {}, set()
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "AWS_EC2_METADATA_DISABLED": "true",
            "DO_NOT_TRACK": "true",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        }

    def free_port(self):
        while True:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            if port not in self._ports:
                self._ports.add(port)
                return port

    def run(self, command, env=None, check=True, **options):
        options = {"cwd": self.folder, "env": self.environment | (env or {})} | options
        result = subprocess.run(command, capture_output=True, text=True, timeout=180, **options)
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def start(self, name, command, env=None, **options):
        options = {"cwd": self.folder, "env": self.environment | (env or {})} | options
        with (self.folder / f"{name}.log").open("w") as log:
            self._children[name] = Child(command, stdout=log, stderr=subprocess.STDOUT, **options)
        self._stack.callback(self._children[name].stop, grace_seconds=2)
        return self._children[name].process

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def wait_for(self, name, condition):
        """Fails with that program's log if it ends first."""
        deadline = time.monotonic() + 180
        while not (result := condition()):
            assert self._children[name].process.poll() is None, self.log(name)
            assert time.monotonic() < deadline, self.log(name)
            time.sleep(0.5)
        return result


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
