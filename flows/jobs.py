"""Jobs that are flow runs, each a child of the flow that starts it."""

import contextvars
import logging
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID, uuid4

from prefect import Flow, Task
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, StateType
from prefect.client.schemas.responses import DeploymentResponse
from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Cancelling, Pending

from skerry.config.placement import RoleConfig
from skerry.config.schema import Config
from skerry.errors import UserError
from skerry.flows.orchestration import (
    ISLAND_TAG,
    SERVICE_TAG,
    TRIAL_TAG,
    as_outage,
    pool_problem,
    this_flow_run,
)
from skerry.flows.redeploying import teams_settings
from skerry.hashing import digest
from skerry.jobs.job import Job, JobState, Phase
from skerry.jobs.process import ProcessJob
from skerry.processes import python_command
from skerry.services.assignment import Role
from skerry.storage.location import Location

logger = logging.getLogger(__name__)

_CANCEL_SECONDS = 10
_PHASES: dict[StateType, Phase] = {
    StateType.SCHEDULED: "waiting",
    StateType.PENDING: "waiting",
    StateType.COMPLETED: "finished",
    StateType.FAILED: "failed",
    StateType.CRASHED: "crashed",
    StateType.CANCELLED: "cancelled",
}


class DeploymentJob:
    """`run_deployment` does not raise for a child that fails, so its state is all that tells."""

    def __init__(self, client: SyncPrefectClient, flow_run: FlowRun, pool: str | None) -> None:
        self._client, self._id, self._pool = client, flow_run.id, pool

    def state(self) -> JobState:
        with as_outage():
            try:
                state = self._client.read_flow_run(self._id).state
            except ObjectNotFound:
                return JobState("cancelled", "its flow run was deleted")
            assert state is not None
            phase = _PHASES.get(state.type, "running")
            if phase == "failed" and "an exception: ConnectionError: " in (state.message or ""):
                phase = "crashed"  # an outage, which may pass
            if phase != "waiting":
                return JobState(phase, (state.message or "").rpartition("UserError: ")[2])
            if state.is_scheduled() and self._pool and (problem := pool_problem(self._client, self._pool)):
                return JobState("unattended", problem)
            return JobState("waiting", f"its flow run is {state.name} on the work pool {self._pool!r}")

    def stop(self, patience_seconds: float = 0) -> None:
        """A worker that has died cancels nothing, so in the end the state is set from here."""
        with as_outage(), suppress(ObjectNotFound):
            if self._wait(patience_seconds).phase == "running":
                self._client.set_flow_run_state(self._id, Cancelling())
                self._wait(_CANCEL_SECONDS)
            if not self.state().has_ended:
                self._client.set_flow_run_state(self._id, Cancelled(), force=True)

    def _wait(self, seconds: float) -> JobState:
        deadline = time.monotonic() + seconds
        while not (state := self.state()).has_ended and time.monotonic() < deadline:
            time.sleep(0.25)
        return state


class Deployments:
    """Starts children from any thread. Make it in the flow's own."""

    shares_disk = False

    def __init__(self) -> None:
        self._parent, self._client = this_flow_run()
        self._context = contextvars.copy_context()

    def start(self, name: str, role: Role, settings: RoleConfig, assignment: Location) -> Job:
        with as_outage():
            deployment = self._on_pool("inference" if role == "inference" else "trainer", settings.pool)
        return self._submit(
            deployment,
            str(assignment),  # which names the run, the attempt, the role, the replica and the launch
            parameters={"assignment": str(assignment)},
            flow_run_name=f"{self._parent.name}/{name}",
            job_variables=_job_variables(settings),
            tags=[SERVICE_TAG],
        )

    def start_trial(self, name: str, key: str, parameters: dict[str, Any]) -> Job:
        parent = self._parent
        return self._start_run(name, key, parameters, TRIAL_TAG, parent.work_pool_name, parent.job_variables)

    def start_island(
        self, name: str, key: str, parameters: dict[str, Any], own: Config, pool: str | None
    ) -> Job:
        """One that has no services is itself the GPU job."""
        role, usual, variables = (
            own.placement.trainer,
            self._parent.work_pool_name,
            self._parent.job_variables,
        )
        if own.placement.type == "embedded":
            gpus = (own.trainer.devices or 1) if role.gpus is None else role.gpus
            usual, variables = role.pool, _job_variables(role.model_copy(update={"gpus": gpus}))
        return self._start_run(name, key, parameters, ISLAND_TAG, pool or usual, variables)

    def _start_run(
        self, name: str, key: str, parameters: dict[str, Any], tag: str, pool: str | None, variables: Any
    ) -> Job:
        with as_outage():
            deployment = self._on_pool("train", pool)
        options = {"flow_run_name": name, "job_variables": variables, "tags": [tag]}
        return self._submit(deployment, key, parameters=parameters, **options)

    def _submit(self, deployment: DeploymentResponse, key: str, **options: Any) -> Job:
        with as_outage():
            flow_run: Any = self._context.copy().run(
                run_deployment, deployment.id, timeout=0, idempotency_key=digest("job", key), **options
            )
        return DeploymentJob(self._client, flow_run, deployment.work_pool_name)

    def _on_pool(self, flow: str, pool: str | None) -> DeploymentResponse:
        """A deployment belongs to one pool, so another pool gets its own copy of the default one."""
        client = self._client
        try:
            default = client.read_deployment_by_name(f"{flow}/default")
        except ObjectNotFound:
            raise UserError(
                f"Prefect has no deployment {flow}/default; run `skerry deploy` against it"
            ) from None
        if pool is None or pool == default.work_pool_name:
            return default
        try:
            client.read_work_pool(pool)
        except ObjectNotFound:
            raise UserError(f"there is no work pool {pool!r}") from None
        copied = default.model_dump(
            include={"flow_id", "entrypoint", "path", "pull_steps", "parameter_openapi_schema"}
        )
        kept = teams_settings(client, f"{flow}/on-{pool}", pool)
        created: UUID = client.create_deployment(name=f"on-{pool}", work_pool_name=pool, **copied, **kept)
        return client.read_deployment(created)


def _job_variables(settings: RoleConfig) -> dict[str, Any]:
    return (
        {"gpus": settings.gpus}
        | ({"image": settings.image} if settings.image else {})
        | settings.job_variables
    )


def start_subflow_process(
    flow: Flow[..., Any],
    tag: str,
    name: str,
    key: str,
    parameters: dict[str, Any],
    variables: Mapping[str, str] = {},
) -> Job:
    """Where there are no workers: the flow run is made here, and run by a child process."""
    parent, client = this_flow_run()
    with as_outage():
        link = client.create_task_run(
            Task(lambda: None, name=tag.removeprefix("skerry-")),
            parent.id,
            f"{key}/{uuid4()}",
            state=Pending(),
        )
        flow_run = client.create_flow_run(flow, name, parameters, tags=[tag], parent_task_run_id=link.id)
    environment = os.environ | get_current_settings().to_environment_variables(exclude_unset=True)

    def relay(line: str) -> None:
        if line.startswith("warning: "):
            logger.warning("%s: %s", name, line.removeprefix("warning: "))

    return ProcessJob(
        python_command("skerry.flows.subflow", flow_run.id), relay, {**environment, **variables}
    )
