"""The training flow. The whole algorithm is here, as calls to tasks."""

from contextlib import ExitStack

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.runtime import flow_run

from skerry.config.schema import Config
from skerry.flows.driver import drive
from skerry.flows.jobs import Deployments
from skerry.flows.orchestration import mark_crashed, prefect_location
from skerry.flows.parameters import ConfigParameter, OverridesParameter
from skerry.flows.report import PrefectMonitor
from skerry.monitors import Monitor, Tracker
from skerry.monitors.clients import require_clients
from skerry.monitors.console import ConsoleMonitor
from skerry.monitors.mlflow import MlflowMonitor
from skerry.monitors.prime import PrimeMonitor
from skerry.monitors.wandb import WandbMonitor
from skerry.run.attempt import open_run
from skerry.run.run import Run
from skerry.store.run_store import newest_checkpoint
from skerry.store.status import Status, read_status
from skerry.tasks.checkpoint import checkpoint
from skerry.tasks.connect import connect_clients
from skerry.tasks.evaluate import evaluate
from skerry.tasks.filter import filter_groups
from skerry.tasks.publish import export_model, publish_weights
from skerry.tasks.rollouts import generate_rollouts
from skerry.tasks.sync import sync_weights
from skerry.tasks.train_step import train_step


@flow(persist_result=False, result_serializer="json", retries=0)
def train(
    config: ConfigParameter, overrides: OverridesParameter = None, fork: str | None = None
) -> Status | State:
    """Train a model, or resume the run that the config names.

    Args:
        config: A recipe's name, the URI that `skerry deploy CONFIG` printed, or a TOML file's path or URI.
        overrides: Settings to change, such as `optimizer.lr=1e-5` or `name=second-try`.
        fork: `RUN[@STEP]`, a checkpoint to start from.
    """
    return drive(config, overrides, lambda settings: _attempt(settings, fork), progress=newest_checkpoint)


def _attempt(settings: Config, fork: str | None) -> Status:
    require_clients(settings)
    with (
        ConsoleMonitor(settings.steps) as console,
        ExitStack() as stack,  # the monitors close after the run, so that its last save waits for none
        open_run(settings, fork, flow_run.id, on_dead_flow_run=mark_crashed, pools=Deployments()) as run,
    ):
        trackers: list[Tracker] = [MlflowMonitor(run.store), WandbMonitor(run.store), PrimeMonitor(run.store)]
        report = stack.enter_context(PrefectMonitor(run.store, links_to=trackers))
        places = {tracker.name: stack.enter_context(tracker).location for tracker in trackers}
        console.log_start(str(run.store.root), run.step, {"Prefect": prefect_location(), **places})
        if not run.is_finished:
            _train_to_the_end(run, [console, report, *trackers])
    status = read_status(run.store)
    console.log_summary(status)
    return status


def _train_to_the_end(run: Run, monitors: list[Monitor]) -> None:
    policy = connect_clients(run)
    while True:
        if run.evaluation_due:
            evals = evaluate(run, policy)
            for monitor in monitors:
                monitor.log_evals(evals)
        if run.checkpoint_due:
            checkpoint(run, policy)
        if run.step >= run.config.steps:
            break

        pending = run.begin_step()  # with max_policy_age, the next steps' rollouts start as well
        while pending.envs:  # again for the groups that a filter replaces or retries
            rollouts = [generate_rollouts(run, policy, pending, env) for env in pending.envs]
            pending = filter_groups(run, pending, rollouts)
        update = train_step(run, pending)
        if run.membership:  # this run is an island
            update = sync_weights(run, update)
        policy = publish_weights(run, update)

        record = run.end_step()
        for monitor in monitors:
            monitor.log_step(record)
    export_model(run, policy)
