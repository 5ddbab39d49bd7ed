"""Evaluating a model outside a run."""

from contextlib import closing
from typing import Any
from uuid import uuid4

from skerry.config.inference import LocalInferenceConfig
from skerry.config.schema import Config
from skerry.envs.evaluation import evaluate_env
from skerry.episodes import Group
from skerry.errors import UserError
from skerry.records import EvalRecord
from skerry.run.placing import place
from skerry.run.plan import Plan
from skerry.run.runtime import Runtime
from skerry.services.service import Launcher
from skerry.storage.location import Location
from skerry.store.islands_status import read_islands_status
from skerry.store.islands_store import IslandsStore
from skerry.store.run_store import RunStore
from skerry.store.status import read_status


def with_model(config: Config, model: str | None) -> Config:
    """`model` may also be a run, which stands for the model that it has exported."""
    if model and ((is_islands := IslandsStore(model).info()) or RunStore(model).info()):
        found = read_islands_status(IslandsStore(model)) if is_islands else read_status(RunStore(model))
        if found.model_uri is None:
            raise UserError(f"{model} is {found.state} at step {found.step}, and has not exported that step")
        model = found.model_uri
    return config.model_copy(update={"model": model, "revision": None}) if model else config


def evaluate_config(
    config: Config, limit: int | None = None, pools: Launcher | None = None
) -> list[tuple[EvalRecord, list[Group]]]:
    """On an inference service if there are `pools` and the config wants them, else on the local engine."""
    envs = [env for env in config.envs if env.eval_data]
    if not envs:
        raise UserError("no env has eval_data, so there is nothing to evaluate on")
    is_dispatched = pools and config.placement.type != "embedded"
    changes: dict[str, Any] = {
        "envs": envs,
        "lora": None,
        "islands": None,
        "island": None,
        "trainer": config.trainer.model_copy(update={"nodes": 1}),
        "placement": config.placement.model_copy(update={"type": "pools" if is_dispatched else "embedded"}),
    }
    if not (is_dispatched or isinstance(config.inference, LocalInferenceConfig)):
        changes["inference"] = LocalInferenceConfig()
    plan, name = Plan(config.model_copy(update=changes)), uuid4().hex
    with closing(Runtime()) as runtime:
        placement = place(plan, runtime.compute, pools, Location(config.store) / ".evals", name, trains=False)
        try:
            runtime.wait(plan.setup(placement, for_training=False))
            runtime.wait(placement.start(None))
            return [
                runtime.wait(evaluate_env(env, placement.sampler, config.eval, 0, limit))
                for env in plan.envs.values()
            ]
        finally:
            runtime.cancel_episodes()
            runtime.wait(placement.aclose())
            runtime.wait(plan.aclose())
