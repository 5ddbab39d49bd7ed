"""The flow that searches settings. Each of its runs is a child run of the training flow."""

from functools import partial
from typing import Any

from prefect import flow
from prefect.client.schemas.objects import State

from skerry.config.schema import Config
from skerry.errors import UserError
from skerry.flows.artifacts import linked
from skerry.flows.driver import drive
from skerry.flows.jobs import Deployments, start_subflow_process
from skerry.flows.orchestration import TRIAL_TAG, prefect_location, report, this_flow_run
from skerry.flows.parameters import ConfigParameter, OverridesParameter
from skerry.flows.train import train
from skerry.monitors.mlflow_sweep import MlflowSweepMonitor
from skerry.monitors.trials import describe_best, describe_trial
from skerry.store.sweep_store import SweepStatus, scored_runs
from skerry.sweeps.sweep import open_sweep


@flow(persist_result=False, result_serializer="json", retries=0)
def sweep(config: ConfigParameter, overrides: OverridesParameter = None) -> SweepStatus | State:
    """Run the trials of the config's [sweep] table, or go on with the sweep that it names.

    Args:
        config: A recipe's name, or the URI that `skerry deploy CONFIG` printed.
        overrides: Settings to change, such as `steps=50` or `sweep.max_concurrent=4`.
    """
    return drive(config, overrides, partial(_search, config, overrides), progress=scored_runs)


def _search(source: ConfigParameter, overrides: OverridesParameter, settings: Config) -> SweepStatus:
    has_workers = this_flow_run()[0].deployment_id is not None
    start = Deployments().start_trial if has_workers else partial(start_subflow_process, train, TRIAL_TAG)

    def start_run(name: str, key: str, own: dict[str, Any]) -> Any:
        return start(name, key, {"config": source, "overrides": own})

    with (
        open_sweep(settings, source, overrides, start_run) as search,
        linked(MlflowSweepMonitor(search.store, search.info)) as mlflow,
    ):
        report(f"Sweep {search.store.root}\n  Prefect: {prefect_location()}\n  MLflow: {mlflow.location}")
        for trial in search.run():
            report(describe_trial(trial, search.info.settings.objective))
            mlflow.log_status(search.store.status())
        mlflow.log_status(status := search.store.status())
        if status.best is None:
            raise UserError(f"every trial failed; {describe_trial(status.trials[0], status.objective)}")
    report(describe_best(status))
    return search.store.status()
