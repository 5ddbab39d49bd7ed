"""The commands. Each imports what it needs when it runs, so that the quick ones stay quick."""

import json as jsonlib
import logging
import os
import sys
import time
import traceback
from contextlib import ExitStack, closing, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, CycloptsError, Parameter, validators

from skerry.errors import UserError, describe
from skerry.libraries import configure_libraries
from skerry.terminal import one_line, printable, printed_warnings, show, show_problem

if TYPE_CHECKING:
    from skerry.config.schema import Config

app = App(
    name="skerry",
    help="Reinforcement learning and distillation for language models, as Prefect flows.",
    default_parameter=Parameter(negative=(), show_default=False),
    result_action="return_value",
)

ConfigName = Annotated[str, Parameter(help="A TOML file, or a recipe's name such as `quickstart`.")]
Settings = Annotated[
    list[str] | None,
    Parameter(name="--set", help="KEY=VALUE, such as `optimizer.lr=1e-5`. Repeatable.", json_list=False),
]
AsJson = Annotated[bool, Parameter(help="Print JSON and nothing else.")]


@app.command(sort_key=-1)
def init(folder: Path = Path(), /) -> None:
    """Write a working config, data and reward to edit. It overwrites nothing.

    Args:
        folder: By default, the working directory.
    """
    from skerry.cli.init import write_task

    _print(write_task(folder))


@app.command(sort_key=0)
def train(
    config: ConfigName,
    /,
    *,
    overrides: Settings = None,
    fork: Annotated[
        str | None, Parameter(name="--from", help="RUN[@STEP]: start from that checkpoint.")
    ] = None,
) -> None:
    """Train a model. The same command again resumes."""
    from skerry.flows.launch import launch_flow

    launch_flow("train", config, overrides, fork)


@app.command(sort_key=1)
def check(config: ConfigName, /, *, overrides: Settings = None, json: AsJson = False) -> None:
    """Validate a config, its data and its rewards, without loading weights."""
    settings = _own_config(config, overrides)

    from skerry.cli.reports import describe_check
    from skerry.monitors.clients import require_clients
    from skerry.run.check import check_config

    try:
        require_clients(settings)
    except UserError as error:  # the key may be on the workers alone
        show_problem("warning", f"{error}.")
    with printed_warnings(), redirect_stdout(sys.stderr):
        report = check_config(settings)
    _print(report.model_dump() if json else describe_check(report))


@app.command(name="eval", sort_key=2)
def evaluate(
    config: ConfigName,
    /,
    *,
    model: Annotated[str | None, Parameter(help="A hub id, a model's folder or a finished run.")] = None,
    limit: Annotated[
        int | None,
        Parameter(
            help="Use this many tasks, and print their completions.", validator=validators.Number(gt=0)
        ),
    ] = None,
    overrides: Settings = None,
    json: AsJson = False,
) -> None:
    """Score a model, by default the config's, on the held-out data."""
    settings = _own_config(config, overrides)

    from skerry.cli.reports import describe_evaluation, evaluation_json
    from skerry.run.evaluate import evaluate_config, with_model

    with printed_warnings(), redirect_stdout(sys.stderr):
        results = evaluate_config(with_model(settings, model), limit)
    _print((evaluation_json if json else describe_evaluation)(results, with_samples=limit is not None))


@app.command(sort_key=3)
def status(
    run: str | None = None, /, *, step: int | Literal["last"] | None = None, json: AsJson = False
) -> None:
    """Show a run's curve and steps, a step's groups, a sweep's trials, islands, or the runs in a store.

    Args:
        run: STORE/NAME, or a store. By default `runs`, or SKERRY_STORE.
        step: A step's number or `last`. Shows its groups, with each completion, reward and advantage.
    """
    from skerry.cli.status import report_status
    from skerry.storage.location import Location

    with printed_warnings():
        _print(report_status(Location(run or os.environ.get("SKERRY_STORE") or "runs"), step, json))


@app.command(sort_key=4)
def export(
    run: Annotated[str, Parameter(help="STORE/NAME.")],
    /,
    *,
    step: str = "last",
    merge: Annotated[bool, Parameter(negative="--no-merge")] = True,
    output: str | None = None,
    register: str | None = None,
) -> None:
    """Write one of a run's checkpoints as a Hugging Face model.

    Args:
        step: A step's number, `best` by evaluation, or `last` (the default).
        merge: Merge LoRA into the weights (the default), or write the adapter alone.
        output: A new folder, local or on S3. By default, one under the run's `exports`.
        register: Also upload it to MLflow, as a new version of the registered model of this name.
    """
    from skerry.monitors.registry import register_model
    from skerry.run.export import export_run
    from skerry.storage.location import Location

    with printed_warnings():
        done = export_run(run, step, merge, Location(output) if output else None)
    show(one_line(f"{done.unit} {done.number}: {done.folder}"))
    if register:
        version = register_model(register, done.folder, done.run_id, done.experiment, done.number)
        show(one_line(f"Registered as {register}, version {version}"))


@app.command(sort_key=5)
def sweep(config: ConfigName, /, *, overrides: Settings = None) -> None:
    """Run the trials of the config's sweep table. The same command again resumes."""
    from skerry.flows.launch import launch_flow

    launch_flow("sweep", config, overrides)


@app.command(sort_key=6)
def islands(
    config: ConfigName,
    /,
    *,
    overrides: Settings = None,
    island: Annotated[str | None, Parameter(help="Run only this member, here, and no syncer.")] = None,
) -> None:
    """Train one model on the config's islands. The same command again resumes."""
    from skerry import islands

    islands(config, overrides, island=island)


@app.command(sort_key=7)
def audit(run: Annotated[str, Parameter(help="STORE/NAME, of islands.")], /, *, json: AsJson = False) -> None:
    """Check the hash chain of all rounds, and recompute the kept ones. Exits 1 if one is wrong."""
    from skerry.cli.reports import describe_audit
    from skerry.store.islands_store import IslandsStore
    from skerry.sync.audit import audit

    result = audit(IslandsStore(run))
    _print(result.model_dump() if json else describe_audit(result))
    if result.problem:
        sys.exit(1)


@app.command(sort_key=8)
def deploy(
    config: ConfigName | None = None,
    /,
    *,
    overrides: Settings = None,
    cron: str | None = None,
    timezone: str | None = None,
    include: Annotated[list[Path] | None, Parameter(json_list=False)] = None,
    pool_type: Literal["process", "docker", "kubernetes"] = "process",
    image: str | None = None,
) -> None:
    """Create the work pools and deployments, and upload a config with the data and code that it names.

    Args:
        config: A TOML file or a recipe's name. It also gets a deployment under its own name.
        cron: When that deployment starts by itself, such as `0 2 * * *`.
        timezone: Of the schedule. UTC by default.
        include: A file that the config's code opens. Repeatable.
        pool_type: Of the pools that are missing. `process` by default.
        image: The default image of the pools that are missing.
    """
    from skerry.config.load import load_config

    settings = load_config(config, overrides) if config else None

    from skerry.flows.deploy import deploy as register

    with printed_warnings():
        register(
            settings, cron=cron, timezone=timezone, included=include or [], pool_type=pool_type, image=image
        )


@app.command(sort_key=9)
def ui(*, prefect_port: int = 4200, mlflow_port: int = 5000) -> None:
    """Serve the embedded Prefect and MLflow UIs on loopback, until interrupted.

    Args:
        prefect_port: 4200 by default, or a free one if that is taken.
        mlflow_port: 5000 by default, or a free one if that is taken.
    """
    from skerry.flows.embedded import start_mlflow, start_prefect

    with ExitStack() as stack:
        servers = [
            stack.enter_context(closing(start_prefect(prefect_port, ui=True))),
            stack.enter_context(closing(start_mlflow(mlflow_port))),
        ]
        for server in servers:
            server.wait_until_ready()
            show(f"{server.name}: {server.url}")
        show("Ctrl-C stops both.")
        while True:
            time.sleep(1)
            for server in servers:
                server.require_alive()


def _own_config(config: str, overrides: list[str] | None) -> "Config":
    from skerry.config.load import load_config
    from skerry.config.members import own_config

    return own_config(load_config(config, overrides))


def _print(output: str | dict[str, Any]) -> None:
    try:
        show(output if isinstance(output, str) else jsonlib.dumps(output))
    except BrokenPipeError:  # `head` has read enough, and the flush at exit must not fail as well
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main() -> None:
    configure_libraries()
    logging.raiseExceptions = False  # or Prefect prints each log it fails to send, and leaves its line open
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(sys.argv[1:], exit_on_error=False, print_error=False)
    except (CycloptsError, UserError) as error:
        show_problem("error", str(error))
        sys.exit(2)
    except OSError as error:
        show_problem("error", describe(error))
        sys.exit(1)
    except Exception:  # a fault of ours, whose message may still quote a user's or a model's text
        print(printable(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(1)
