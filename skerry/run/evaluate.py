"""Evaluating a model outside a run."""

from contextlib import closing

from skerry.config.schema import Config
from skerry.envs.evaluation import evaluate_env
from skerry.episodes import Group
from skerry.errors import UserError
from skerry.inference.local import LocalEngine
from skerry.model.policy import load_policy
from skerry.records import EvalRecord
from skerry.run.plan import Plan
from skerry.run.runtime import Runtime


def evaluate_config(config: Config, limit: int | None = None) -> list[tuple[EvalRecord, list[Group]]]:
    envs = [env for env in config.envs if env.eval_data]
    if not envs:
        raise UserError("no env has eval_data, so there is nothing to evaluate on")
    plan = Plan(config.model_copy(update={"envs": envs}))
    with closing(Runtime()) as runtime:
        try:
            runtime.wait(plan.setup())
            policy = runtime.compute(load_policy, plan.model, config.trainer)
            engine = LocalEngine(policy, config.inference, runtime.compute_thread)
            return [runtime.wait(evaluate_env(env, engine, 0, limit)) for env in plan.envs.values()]
        finally:
            runtime.cancel_episodes()
            runtime.wait(plan.aclose())
