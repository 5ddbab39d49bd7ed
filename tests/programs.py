"""Other people's programs, run for tests."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from skerry.processes import Child


def find_tool(name):
    """CI sets TEST_SERVERS, so it can never skip the tests that need one."""
    installed = os.environ.get("TEST_SERVERS")
    folders = [installed, str(Path(sys.executable).parent), os.environ["PATH"]]
    found = shutil.which(name, path=os.pathsep.join(filter(None, folders)))
    if not (found or installed):
        pytest.skip(f"no {name}: run infra/install-test-servers.sh DIR and set TEST_SERVERS=DIR/bin")
    assert found, f"{name} is neither in {installed} nor on PATH"
    return found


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
