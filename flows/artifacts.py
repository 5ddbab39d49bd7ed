"""A flow run's artifacts, which are written from a thread so that Prefect being down holds nothing up."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TypeVar

from prefect.exceptions import PrefectHTTPStatusError

from skerry.flows import mlflow_link
from skerry.flows.orchestration import this_flow_run
from skerry.monitors.mlflow_islands import MlflowIslandsMonitor
from skerry.monitors.mlflow_sweep import MlflowSweepMonitor
from skerry.monitors.report import link
from skerry.monitors.sender import Sender

Parent = TypeVar("Parent", MlflowSweepMonitor, MlflowIslandsMonitor)


class Artifacts:
    """Its methods are for the jobs of its sender."""

    def __init__(self) -> None:
        self._flow_run, self._client = this_flow_run()
        self.sender = Sender("Prefect's report", str(self._client.api_url))
        self._ids: dict[str, str] = {}  # by key
        self._embedded_mlflow: str | None = None

    def write_link(self, name: str, url: str) -> None:
        key = name.lower().replace("&", "and")
        self.write(key, "markdown", link(name, self.reachable(url)), f"This run in {name}")

    def reachable(self, url: str) -> str:
        """The embedded MLflow has no address yet, and only an embedded Prefect can forward to it later."""
        if not url.startswith("#"):
            return url
        if self._embedded_mlflow is None:
            try:
                self._client.request("GET", mlflow_link.PROBE)  # type: ignore[arg-type]
                self._embedded_mlflow = mlflow_link.ROUTE
            except PrefectHTTPStatusError as error:
                if error.response.is_server_error:
                    raise
                self._embedded_mlflow = f"{mlflow_link.address()}/"
        return self._embedded_mlflow + url

    def write(self, key: str, kind: str, data: object, description: str) -> None:
        """Not through the client's own methods, which store each version once more, as an event."""
        request, flow_run_id = self._client.request, str(self._flow_run.id)
        content = {"data": data, "description": description}
        if key not in self._ids:  # an earlier try, or an earlier start in this flow run, may have made it
            only = {"artifacts": {"key": {"any_": [key]}, "flow_run_id": {"any_": [flow_run_id]}}}
            new = content | {"key": key, "type": kind, "flow_run_id": flow_run_id}
            found = request("POST", "/artifacts/filter", json=only).json()
            self._ids[key] = (found[0] if found else request("POST", "/artifacts/", json=new).json())["id"]
        try:
            request("PATCH", "/artifacts/{id}", path_params={"id": self._ids[key]}, json=content)
        except PrefectHTTPStatusError as error:
            if error.response.status_code == 404:  # someone has deleted it, and the retry makes another
                del self._ids[key]
            raise


@contextmanager
def linked(monitor: Parent) -> Iterator[Parent]:
    """Enter a sweep's or a syncer's monitor, and link this flow run to its MLflow run once that exists."""
    artifacts = Artifacts()

    def send_link() -> None:
        if monitor.run.url:
            artifacts.sender.put(partial(artifacts.write_link, "MLflow", monitor.run.url))

    artifacts.sender.start()
    monitor.run.put(send_link)
    with closing(artifacts.sender), monitor:
        yield monitor
