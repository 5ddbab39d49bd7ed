"""What flows ask of the Prefect server besides running tasks."""

import contextvars
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

import httpx
from prefect import get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, WorkerStatus
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.logging.handlers import APILogHandler
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Crashed

from skerry.errors import UserError
from skerry.terminal import command_line, printable, show, without_credentials

logger = logging.getLogger(__name__)

SERVICE_TAG, TRIAL_TAG, STANDBY_TAG = "skerry-service", "skerry-trial", "skerry-standby"
ISLAND_TAG = "skerry-island"
_REFUSALS = (400, 401, 403, 409, 413, 422)


def prefect_location() -> str:
    return without_credentials(get_current_settings().api.url or "Prefect's temporary server")


def report(text: str) -> None:
    """On the terminal, and in this flow run's log."""
    show(text)
    get_run_logger().info("%s", printable(text))


def this_flow_run() -> tuple[FlowRun, SyncPrefectClient]:
    """The client may be used from any thread, for as long as the flow runs."""
    context = FlowRunContext.get()
    assert context and context.flow_run and isinstance(context.client, SyncPrefectClient)
    return context.flow_run, context.client


@contextmanager
def as_outage() -> Iterator[None]:
    """A server that cannot be reached may come back. One that refuses a request will not change its mind."""
    try:
        yield
    except httpx.HTTPError as error:
        reply = error.response if isinstance(error, httpx.HTTPStatusError) else None
        if reply and reply.status_code in _REFUSALS:
            raise UserError(f"Prefect refused a request: {reply.text[:300]}") from None
        cause = f"status {reply.status_code}" if reply else type(error).__name__
        raise ConnectionError(f"Prefect does not answer ({cause})") from None


def pool_problem(client: SyncPrefectClient, name: str) -> str | None:
    """Why nothing on that pool can start, if it cannot. Prefect itself starts the jobs of some types."""
    pool = client.read_work_pool(name)
    if pool.is_paused:
        return f"the work pool {name!r} is paused"
    workers = client.read_workers_for_work_pool(name)
    if pool.is_push_pool or pool.is_managed_pool or any(w.status == WorkerStatus.ONLINE for w in workers):
        return None
    start = command_line("prefect", "worker", "start", "--pool", name)
    return f"the work pool {name!r} has no worker; start one with `{start}`"


def all_flow_runs(client: SyncPrefectClient, conditions: FlowRunFilter) -> list[FlowRun]:
    """One request gives only a page, of a size that the server sets."""
    found: list[FlowRun] = []
    while page := client.read_flow_runs(flow_run_filter=conditions, offset=len(found)):
        found += page
    return found


def mark_crashed(flow_run_id: str) -> None:
    """A flow run whose process was killed would show as running for ever, and so might its services."""
    try:
        with as_outage():
            _mark_crashed(flow_run_id)
    except (ConnectionError, UserError) as error:  # training does not depend on it
        logger.warning("The flow run of the last start may still show as running (%s).", error)


def _mark_crashed(flow_run_id: str) -> None:
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        state = client.read_flow_run(UUID(flow_run_id)).state
        if state and not state.is_final():
            client.set_flow_run_state(UUID(flow_run_id), Crashed(message="Its process has died."), force=True)
        children = FlowRunFilter.model_validate(
            {"parent_flow_run_id": {"any_": [flow_run_id]}, "tags": {"all_": [SERVICE_TAG]}}
        )
        for service in all_flow_runs(client, children):
            if service.state and not service.state.is_final():
                client.set_flow_run_state(service.id, Cancelled(message="Its driver is gone."), force=True)


@contextmanager
def warnings_in_prefect() -> Iterator[None]:
    """Show skerry's warnings, from whichever thread, in this flow run's log."""
    flow_run_id, handler = str(this_flow_run()[0].id), APILogHandler(logging.WARNING)
    settings = contextvars.copy_context()

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            record.flow_run_id = flow_run_id
            settings.copy().run(handler.handle, record)

    logging.getLogger("skerry").addHandler(relay := Relay(logging.WARNING))
    try:
        yield
    finally:
        logging.getLogger("skerry").removeHandler(relay)
