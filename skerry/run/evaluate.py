"""Evaluating a model outside a run, on the local engine."""

from contextlib import closing

from skerry.config.inference import LocalInferenceConfig
from skerry.config.schema import Config
from skerry.envs.evaluation import evaluate_env
from skerry.episodes import Group
from skerry.errors import UserError
from skerry.inference.frozen_host import LocalFrozenHost
from skerry.inference.local import LocalEngine
from skerry.model.policy import load_policy
from skerry.records import EvalRecord
from skerry.run.plan import Plan
from skerry.run.runtime import Runtime


def evaluate_config(config: Config, limit: int | None = None) -> list[tuple[EvalRecord, list[Group]]]:
    envs = [env for env in config.envs if env.eval_data]
    if not envs:
        raise UserError("no env has eval_data, so there is nothing to evaluate on")
    plan = Plan(config.model_copy(update={"envs": envs, "lora": None}))
    settings = plan.inference if isinstance(plan.inference, LocalInferenceConfig) else LocalInferenceConfig()
    with closing(Runtime()) as runtime:
        try:
            runtime.wait(plan.setup(LocalFrozenHost(config.trainer, runtime.compute), for_training=False))
            engine = LocalEngine(
                runtime.call(load_policy, plan.model, config.trainer), settings, runtime.compute
            )
            return [
                runtime.wait(evaluate_env(env, engine, config.eval, 0, limit)) for env in plan.envs.values()
            ]
        finally:
            runtime.cancel_episodes()
            runtime.wait(plan.aclose())
