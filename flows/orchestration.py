"""What flows ask of the Prefect server besides running tasks."""

from contextlib import suppress
from uuid import UUID

from prefect import get_client
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.states import Crashed

from skerry.terminal import without_credentials


def prefect_location() -> str:
    return without_credentials(get_current_settings().api.url or "Prefect's temporary server")


def mark_crashed(flow_run_id: str) -> None:
    """A flow run whose process was killed would otherwise show as running for ever."""
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        state = client.read_flow_run(UUID(flow_run_id)).state
        if state and not state.is_final():
            message = "Its process died, and another flow run has resumed the run."
            client.set_flow_run_state(UUID(flow_run_id), Crashed(message=message), force=True)
