"""One start of a run, from taking its lock to recording how it ended."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from skerry.config.members import require_nothing_private
from skerry.config.schema import Config
from skerry.errors import TrainerLost, UserError, describe
from skerry.run.placing import is_embedded, place
from skerry.run.plan import Plan
from skerry.run.run import Run
from skerry.run.runtime import Runtime
from skerry.services.service import Launcher
from skerry.storage.locks import Superseded
from skerry.store.islands_store import ISLANDS_TAG
from skerry.store.resume import rewind
from skerry.store.run_store import Attempt, RunStore, ending
from skerry.sync.membership import open_membership

logger = logging.getLogger(__name__)


@contextmanager
def open_run(
    config: Config,
    fork: str | None,
    flow_run_id: str | None,
    on_dead_flow_run: Callable[[str], object],
    pools: Launcher | None = None,
) -> Iterator[Run]:
    """The run, rewound to its newest checkpoint. However the block ends, the last whole step is saved."""
    store = RunStore(f"{config.store}/{config.name}")
    require_nothing_private(config)
    if fork and config.island:
        raise UserError("an island starts from its run's global weights, so it cannot be a fork")
    with ExitStack() as stack:
        membership = stack.enter_context(open_membership(config)) if config.island else None
        # A hub model's main branch may move on during a run, so later starts keep to the first one's commit.
        stored = store.config() if store.info() and store.checkpoints.steps() else None
        is_same = stored and (stored.config.model, stored.config.revision) == (config.model, config.revision)
        if membership:
            plan = Plan(_tagged(config, membership.info.id), membership.commit)
        else:
            plan = Plan(config, stored.commit if stored and is_same else None)
        # Services say which type they compute in once they have started.
        resolved = plan.resolve(None if is_embedded(config) else stored.dtype if stored else "float32")
        stack.enter_context(store.writing())
        runtime = stack.enter_context(closing(Runtime()))
        previous = store.last_attempt()
        checkpoint = rewind(store, resolved, fork)
        attempt = Attempt(number=previous.number + 1 if previous else 1, flow_run_id=flow_run_id)
        audience = f"{store.require_info().id}/{attempt.number}"
        run = Run(
            plan,
            store,
            runtime,
            checkpoint,
            partial(place, plan, runtime.compute, pools, store.root, audience),
            membership,
        )
        stack.callback(lambda: runtime.wait(run.aclose()))
        (store.root / "services").remove()  # what a killed attempt has left
        store.write_attempt(attempt)
        for env in plan.envs.values():
            env.identify(store.require_info().id, attempt.number)
        try:
            if previous and previous.flow_run_id and previous.flow_run_id != flow_run_id:
                on_dead_flow_run(previous.flow_run_id)
            yield run
        except BaseException as error:
            attempt.state, attempt.error = ending(error)
            run.runtime.cancel_episodes()
            if run.is_connected and run.is_worth_saving and not isinstance(error, TrainerLost | Superseded):
                _save_last_step(run)
            with suppress(OSError, Superseded):  # the first error is the one to report
                store.write_attempt(attempt)
            raise
        attempt.state = "finished"
        store.write_attempt(attempt)


def _tagged(config: Config, islands_id: str) -> Config:
    mlflow = config.mlflow.model_copy(update={"tags": config.mlflow.tags | {ISLANDS_TAG: islands_id}})
    return config.model_copy(update={"mlflow": mlflow})


def _save_last_step(run: Run) -> None:
    run.placement.interrupt()
    try:
        run.runtime.call(run.save)
    except Exception as error:
        logger.warning("Step %d could not be saved (%s).", run.step, describe(error))
