"""What every driver does around its work, so that it can run with nobody watching."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import UTC, timedelta
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import TerminationSignal
from prefect.states import Cancelled

from skerry.config.load import ConfigSource, Overrides, load_config
from skerry.config.members import own_config
from skerry.config.schema import Config
from skerry.errors import TrainerLost, UserError
from skerry.flows.orchestration import (
    ISLAND_TAG,
    STANDBY_TAG,
    all_flow_runs,
    as_outage,
    mark_crashed,
    this_flow_run,
    warnings_in_prefect,
)
from skerry.flows.outages import remembered
from skerry.flows.standby import NAME_LABEL, REPLACES_LABEL, is_cancelled, restarts_before, standby_kept
from skerry.jobs.restarts import Restarts
from skerry.libraries import configure_libraries
from skerry.storage.location import Location
from skerry.storage.locks import LEASE_SECONDS, lock_on
from skerry.store.run_store import unmasked

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SCHEDULED_TAG = "auto-scheduled"  # Prefect's own, which a standby inherits
_STARTING = timedelta(minutes=30)  # a firing that has no standby after this long has died


def drive(
    source: ConfigSource,
    overrides: Overrides,
    work: Callable[[Config], T],
    progress: Callable[[Location], object] = lambda _: None,
    on_workers: Literal["pools", "embedded"] = "pools",
) -> T | State:
    """Call `work` with the config as this flow run means it, and again if it loses its trainer.

    `progress` looks into the run's folder. Restarts are counted anew whenever its result has changed.
    `on_workers` is the placement in a deployment's run, if the config names none.
    """
    configure_libraries()
    return remembered(lambda: _drive(source, overrides, work, progress, on_workers))


def _drive(
    source: ConfigSource,
    overrides: Overrides,
    work: Callable[[Config], T],
    progress: Callable[[Location], object],
    on_workers: str,
) -> T | State:
    flow_run, client = this_flow_run()
    with warnings_in_prefect():
        config, reason = _prepare(source, overrides, on_workers, flow_run, client)
        if reason:
            return Cancelled(name="Skipped", message=reason)
        mark = partial(progress, Location(config.store) / config.name)
        with standby_kept(flow_run, client, config, mark) if flow_run.deployment_id else nullcontext():
            restarts = Restarts(config.placement.max_restarts, mark)
            while True:
                try:
                    with _signals_unmasked():
                        return work(config)
                except TerminationSignal:
                    # Prefect knows a cancel only while its own handler is in place, and we hold signals back.
                    with suppress(ConnectionError), as_outage():
                        if flow_run.deployment_id and is_cancelled(client, flow_run.id):
                            return Cancelled()
                    raise
                except TrainerLost as error:
                    if not restarts.take():
                        raise UserError(
                            f"{error}, and placement.max_restarts allows no more restarts"
                        ) from None
                    logger.warning("As %s, the run goes on from its last checkpoint.", error)


@contextmanager
def _signals_unmasked() -> Iterator[None]:
    """A driver that seemed to have failed would dismiss its standby."""
    try:
        yield
    except Exception as error:
        if (first := unmasked(error)) is not error:
            raise first from None
        raise


def _prepare(
    source: ConfigSource, overrides: Overrides, on_workers: str, flow_run: FlowRun, client: SyncPrefectClient
) -> tuple[Config, str | None]:
    """The config, and why this flow run is not needed, if so. A replacement waits out an outage."""
    is_standby = REPLACES_LABEL in flow_run.labels
    deadline = time.monotonic() + (
        _STARTING.total_seconds() if is_standby or ISLAND_TAG in flow_run.tags else 0
    )
    while True:
        try:
            config = own_config(_as_meant(load_config(source, overrides), on_workers, flow_run))
            with as_outage():
                if flow_run.deployment_id:
                    _require_lasting_store(config, flow_run, client)
                if is_standby:
                    return config, _why_not_needed(config, flow_run, client)
                if flow_run.auto_scheduled:
                    client.set_flow_run_name(flow_run.id, config.name)
                    return config, _earlier_firing(flow_run, client)
            return config, None
        except ConnectionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(10)


def _as_meant(config: Config, on_workers: str, flow_run: FlowRun) -> Config:
    name = str(flow_run.labels.get(NAME_LABEL, config.name))
    if flow_run.auto_scheduled and flow_run.expected_start_time:
        name = f"{name[:84]}-{flow_run.expected_start_time.astimezone(UTC):%Y%m%dT%H%M%S}"
    kind = config.placement.type or (on_workers if flow_run.deployment_id else "embedded")
    return config.model_copy(
        update={"name": name, "placement": config.placement.model_copy(update={"type": kind})}
    )


def _require_lasting_store(config: Config, flow_run: FlowRun, client: SyncPrefectClient) -> None:
    if (store := Location(config.store)).is_remote:
        return
    advice = (
        "set `store`, or SKERRY_STORE on the workers, to s3://... or to a volume that every worker mounts"
    )
    pool = client.read_work_pool(flow_run.work_pool_name).type if flow_run.work_pool_name else "process"
    folder = next(folder for folder in [Path(store), *Path(store).parents] if folder.exists())
    if (pool != "process" or os.environ.get("SKERRY_CONTAINER")) and folder.stat().st_dev == Path(
        "/"
    ).stat().st_dev:
        raise UserError(f"the store {store} would vanish with this container; {advice}")
    here = Path.cwd()  # a process worker makes a temporary one for each flow run
    if (
        Path(store).is_relative_to(here)
        and here.parent == Path(tempfile.gettempdir()).resolve()
        and here.name.endswith("prefect")
    ):
        raise UserError(f"the store {store} would vanish with the worker's temporary folder; {advice}")


def _why_not_needed(config: Config, standby: FlowRun, client: SyncPrefectClient) -> str | None:
    """A standby's time also comes if its driver could not reach Prefect, or was killed when cancelled."""
    replaced = UUID(str(standby.labels[REPLACES_LABEL]))
    if is_cancelled(client, replaced):
        return "The flow run that it stood by for was cancelled."
    lock, deadline = lock_on(Location(config.store) / config.name), time.monotonic() + LEASE_SECONDS
    while lock.has_holder():
        if time.monotonic() > deadline:
            return "The flow run that it stood by for is alive."
        time.sleep(1)
    mark_crashed(str(replaced))
    if restarts_before(standby) > config.placement.max_restarts:
        raise UserError(
            f"the driver of {config.name} has died again, and placement.max_restarts allows no more restarts"
        )
    return None


def _earlier_firing(firing: FlowRun, client: SyncPrefectClient) -> str | None:
    """A firing lasts for as long as it has a standby. Of two that start together, the earlier goes on."""
    unfinished = FlowRunFilter.model_validate(
        {
            "deployment_id": {"any_": [firing.deployment_id]},
            "tags": {"all_": [_SCHEDULED_TAG]},
            "state": {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}},
        }
    )
    for other in all_flow_runs(client, unfinished):
        assert other.state and other.expected_start_time and firing.expected_start_time
        age = firing.expected_start_time - other.expected_start_time
        if STANDBY_TAG in other.tags:
            counts = other.state.is_scheduled() or age < _STARTING
        else:
            counts = not other.state.is_scheduled() and timedelta(0) < age < _STARTING
        if counts and other.parameters == firing.parameters:
            return f"The last firing, {other.labels.get(NAME_LABEL, other.name)}, is still running."
    return None
