"""Prefect and MLflow servers on skerry's own databases. They listen on loopback and die with this process."""

import os
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import httpx

from skerry.errors import UserError
from skerry.flows.mlflow_link import note_address
from skerry.home import home_folder
from skerry.processes import Child, python_command

_START_SECONDS = 180


class Server:
    def __init__(self, name: str, url: str, health: str, command: Sequence[str], **options: Any) -> None:
        self.name, self.url, self._health = name, url, url + health
        self._log = home_folder() / f"{name.lower()}.log"
        with self._log.open("ab") as log:
            self._child = Child(command, stdout=log, stderr=subprocess.STDOUT, cwd=home_folder(), **options)

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self.answers(within_seconds=5):
            if time.monotonic() > deadline:
                raise UserError(f"the embedded {self.name} server did not start in time; see {self._log}")
            time.sleep(0.1)

    def answers(self, within_seconds: float) -> bool:
        self.require_alive()
        with suppress(httpx.TransportError):
            return httpx.get(self._health, trust_env=False, verify=False, timeout=within_seconds).is_success
        return False

    def require_alive(self) -> None:
        if self._child.process.poll() is not None:
            raise UserError(f"the embedded {self.name} server has stopped; see {self._log}")

    def close(self) -> None:
        self._child.stop(grace_seconds=15)


def start_prefect(port: int = 0, ui: bool = False) -> Server:
    """Returns at once, so that the caller can do its own starting meanwhile."""
    database = home_folder() / "prefect.db"
    with _listen(port) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        settings = {
            "HOME": home_folder() / "prefect",
            "SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{database}",
            "SERVER_DATABASE_MIGRATE_ON_START": False,
            "SERVER_DATABASE_TIMEOUT": 60,
            "SERVER_REGISTER_BLOCKS_ON_START": False,
            "SERVER_ANALYTICS_ENABLED": False,
            "SERVER_CORS_ALLOWED_ORIGINS": url,
            "SERVER_UI_ENABLED": ui,
            "SERVER_UI_API_URL": "/api",
            "SERVER_UI_SHOW_PROMOTIONAL_CONTENT": False,
            "SERVER_UI_STATIC_DIRECTORY": home_folder() / "prefect" / "ui",
            "SERVER_SERVICES_TRIGGERS_ENABLED": False,
            # Fewer, larger writes, as the server shares its cores with the model.
            "SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": 200,
            "SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": 200,
        }
        environment = _without("PREFECT_") | {f"PREFECT_{key}": str(value) for key, value in settings.items()}
        command = python_command("skerry.flows.server", listener.fileno(), database)
        return Server("Prefect", url, "/api/health", command, env=environment, pass_fds=[listener.fileno()])


def start_mlflow(port: int = 0) -> Server:
    from skerry.monitors.mlflow_run import embedded_database, open_client

    open_client(None)  # creates the database under its lock
    with _listen(port) as listener:
        port = listener.getsockname()[1]
    options = {
        "backend-store-uri": f"sqlite:///{embedded_database()}",
        "default-artifact-root": (home_folder() / "artifacts").as_uri(),
        "host": "127.0.0.1",
        "port": port,
        "workers": 1,
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    environment = _without("MLFLOW_") | {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    command = python_command("mlflow", "server", "--no-serve-artifacts", *flags)
    note_address(url := f"http://127.0.0.1:{port}")
    return Server("MLflow", url, "/health", command, env=environment)


def _listen(port: int) -> socket.socket:
    """A listener on that port, or on any free one if it is taken."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError:
        return socket.create_server(("127.0.0.1", 0))


def _without(prefix: str) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(prefix)}
