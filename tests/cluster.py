"""A team's set-up on loopback: Prefect on PostgreSQL, MLflow, SeaweedFS, and workers that share no folder."""

import os
import secrets
import shutil
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from programs import Programs, find_tool
from servers import new_bucket
from tiny import wait_for

from skerry.monitors.mlflow_run import open_client


@contextmanager
def postgres_user():
    """Options that run a program in a new folder of its own. PostgreSQL refuses to run as root."""
    with tempfile.TemporaryDirectory() as folder:
        user = {"user": "nobody"} if os.geteuid() == 0 else {}
        if user:
            shutil.chown(folder, **user)
        yield {"cwd": folder} | user


class Cluster:
    def __init__(self, stack):
        # A short path, as vLLM's Unix socket lies below it.
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        self.programs = programs = Programs(self.folder, stack)
        self.secrets = {
            name: f"planted{secrets.token_hex(12)}"
            for name in ("AWS_SECRET_ACCESS_KEY", "SKERRY_SECRET", "HF_TOKEN")
        }
        ports = {name: programs.free_port() for name in ("postgres", "prefect", "mlflow", "s3")}
        urls = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
        keys = {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": self.secrets["AWS_SECRET_ACCESS_KEY"],
        }

        inner = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
        flags = [f"-{flag}={programs.free_port()}" for flag in [*inner, "s3.port.grpc"]]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=.", "-s3"]
        flags += ["-s3.port.iceberg=0", "-volume.max=200", "-master.volumeSizeLimitMB=512"]
        programs.start("s3", [find_tool("weed"), "server", f"-s3.port={ports['s3']}", *flags], keys)

        owner = stack.enter_context(postgres_user())
        programs.run(
            [find_tool("initdb"), "--username=skerry", "--auth=trust", "-EUTF8", "-N", "data"], **owner
        )
        listen = ["-h127.0.0.1", f"-p{ports['postgres']}", "--unix_socket_directories=", "--fsync=off"]
        programs.start("postgres", [find_tool("postgres"), "-Ddata", *listen], **owner)
        self.database = f"skerry@127.0.0.1:{ports['postgres']}/postgres"
        ready = [find_tool("pg_isready"), "-h127.0.0.1", f"-p{ports['postgres']}"]
        programs.wait_for("postgres", lambda: programs.run(ready, check=False).returncode == 0)

        settings = {
            "DATABASE_CONNECTION_URL": f"postgresql+asyncpg://{self.database}",
            "UI_STATIC_DIRECTORY": str(self.folder / "ui"),
            "UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "UI_API_URL": "/api",
        }
        server = ["prefect", "server", "start", "--host=127.0.0.1", f"--port={ports['prefect']}"]
        programs.start("prefect", server, {f"PREFECT_SERVER_{key}": value for key, value in settings.items()})
        server = ["mlflow", "server", "--workers=1", "--host=127.0.0.1", f"--port={ports['mlflow']}"]
        server += ["--backend-store-uri=sqlite:///mlflow.db", "--artifacts-destination=artifacts"]
        programs.start("mlflow", server, {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"})
        for name, route in [("prefect", "/api/health"), ("mlflow", "/health"), ("s3", "/status")]:
            programs.wait_for(name, lambda url=urls[name] + route: _answers(url))

        self.bucket = stack.enter_context(new_bucket(urls["s3"], **keys))
        self.store, self.ui = self.bucket / "runs", urls["prefect"]
        self.environment = (
            keys
            | self.secrets
            | {
                "AWS_ENDPOINT_URL": urls["s3"],
                "AWS_DEFAULT_REGION": "us-east-1",
                "PREFECT_API_URL": f"{urls['prefect']}/api",
                "MLFLOW_TRACKING_URI": urls["mlflow"],
                "SKERRY_STORE": str(self.store),
                "PREFECT_WORKER_QUERY_SECONDS": "1",
                "CUDA_VISIBLE_DEVICES": "",
            }
        )
        self.prefect = stack.enter_context(SyncPrefectClient(f"{urls['prefect']}/api"))
        self.mlflow = open_client(urls["mlflow"])

    def command(self, *arguments, **options):
        """As a user would type it."""
        return self.programs.run(list(map(str, arguments)), self.environment, **{"cwd": Path.cwd()} | options)

    def start_worker(self, name, pool, *options, **environment):
        home = self.folder / name
        (home / "tmp").mkdir(parents=True, exist_ok=True)
        own = {"HOME": str(home), "TMPDIR": str(home / "tmp"), "TEST_MARKER": f"{self.folder.name}/{name}"}
        command = ["prefect", "worker", "start", f"--pool={pool}", f"--name={name}", *options]
        self.programs.start(name, command, self.environment | own | environment, cwd=home)
        self.programs.wait_for(name, lambda: "started!" in self.programs.log(name))

    def processes(self, worker="", mentioning=""):
        """Those of a worker's machine, or of all, whose command line holds that text."""
        found = []
        for process in psutil.process_iter(["environ", "cmdline", "status"]):
            marker = (process.info["environ"] or {}).get("TEST_MARKER", "")
            if (
                marker.startswith(f"{self.folder.name}/{worker}")
                and process.info["status"] != psutil.STATUS_ZOMBIE
            ):
                found += [process] if mentioning in " ".join(process.info["cmdline"]) else []
        return found

    def jobs(self):
        """The processes that workers have started."""
        return set(self.processes()) - set(self.processes("", "worker start"))

    def power_off(self, worker):
        for process in self.processes(worker):
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def submit(self, deployment, config, *overrides, **parameters):
        parameters |= {"config": config, "overrides": list(overrides)}
        found = self.prefect.read_deployment_by_name(deployment)
        return self.prefect.create_flow_run_from_deployment(found.id, parameters=parameters).id

    def flow_runs(self, **conditions):
        found = self.prefect.read_flow_runs(flow_run_filter=FlowRunFilter(**conditions))
        return sorted(found, key=lambda run: run.created)

    def children(self, flow_run_id):
        return self.flow_runs(parent_flow_run_id={"any_": [flow_run_id]})

    def ended(self, flow_run_id, seconds=400):
        """The flow run's final state."""

        def final():
            state = self.prefect.read_flow_run(flow_run_id).state
            return state if state.is_final() else None

        return wait_for(final, seconds, pause=1)

    def unfinished(self):
        return self.flow_runs(state={"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING", "CANCELLING"]}})

    def is_idle(self):
        return not self.unfinished() and not self.jobs()


@contextmanager
def real_cluster():
    with ExitStack() as stack:
        cluster = Cluster(stack)
        try:
            yield cluster
        finally:
            cluster.power_off("")


def _answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
