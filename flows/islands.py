"""The syncer's flow. Each island is a child run of the training flow."""

from functools import partial

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.runtime import flow_run

from skerry.config.load import parse_overrides
from skerry.config.members import member_config
from skerry.config.schema import Config
from skerry.errors import UserError
from skerry.flows.artifacts import linked
from skerry.flows.driver import drive
from skerry.flows.jobs import Deployments, start_subflow_process
from skerry.flows.orchestration import ISLAND_TAG, mark_crashed, prefect_location, report, this_flow_run
from skerry.flows.parameters import ConfigParameter, OverridesParameter
from skerry.flows.train import train
from skerry.jobs.job import Job
from skerry.monitors.mlflow_islands import MlflowIslandsMonitor
from skerry.monitors.rounds import describe_outcome, describe_round
from skerry.processes import threads_for_each
from skerry.store.islands_status import IslandsStatus, read_islands_status
from skerry.sync.islands_run import merged_rounds, open_islands
from skerry.tasks.sync import export_global_model, merge_round, start_islands


@flow(persist_result=False, result_serializer="json", retries=0)
def islands(config: ConfigParameter, overrides: OverridesParameter = None) -> IslandsStatus | State:
    """Train one model on the islands of the config's [islands] table, or go on with the run that it names.

    Args:
        config: A recipe's name, or the URI that `skerry deploy CONFIG` printed.
        overrides: Settings to change, such as `islands.sync_every=8` or `islands.members.east.pool=site-a`.
    """
    return drive(config, overrides, partial(_sync, config, overrides), merged_rounds, on_workers="embedded")


def _sync(source: ConfigParameter, overrides: OverridesParameter, settings: Config) -> IslandsStatus:
    if settings.island:
        raise UserError(
            "`island` is for one island's own run: use `skerry islands --island`, or the flow train"
        )
    start = partial(_start_island, source, overrides, settings)
    with (
        open_islands(settings, flow_run.id, mark_crashed, start) as run,
        linked(MlflowIslandsMonitor(run.store, run.resolved)) as mlflow,
    ):
        report(f"Islands {run.store.root}\n  Prefect: {prefect_location()}\n  MLflow: {mlflow.location}")
        start_islands(run)
        while number := run.wait_for_round():
            if round := merge_round(run, number):
                report(describe_round(round))
                mlflow.log_round(round)
        export_global_model(run)
        run.finish()
    report(describe_outcome(status := read_islands_status(run.store)))
    return status


def _start_island(
    source: ConfigParameter, overrides: OverridesParameter, settings: Config, name: str, key: str
) -> Job:
    assert settings.islands is not None
    decided = {"name": settings.name, "placement.type": settings.placement.type, "island": name}
    parameters = {
        "config": source,
        "overrides": dict(parse_overrides(overrides)) | decided | {"store": settings.store},
    }
    label, own = f"{settings.name}/{name}", member_config(settings, name)
    if this_flow_run()[0].deployment_id:
        return Deployments().start_island(label, key, parameters, own, settings.islands.member(name).pool)
    threads = threads_for_each(sum(not member.by_hand for member in settings.islands.members))
    return start_subflow_process(train, ISLAND_TAG, label, key, parameters, threads)
