"""What `skerry check` finds out about a config without loading weights."""

import logging
from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import median

import torch
from pydantic import BaseModel

from skerry.config.members import launchers_view, with_envs
from skerry.config.schema import Config
from skerry.envs.train_env import TrainEnv
from skerry.envs.trial import Trial
from skerry.errors import UserError
from skerry.hosts.sizing import Estimate, estimate
from skerry.inference.frozen_host import LocalFrozenHost
from skerry.model.source import find_model
from skerry.run.plan import Plan
from skerry.run.runtime import Runtime
from skerry.sync.contracts import algorithm_spec
from skerry.sync.islands_run import agreed_info

logger = logging.getLogger(__name__)

_MEASURED_PROMPTS = 1000


class EnvReport(BaseModel):
    name: str
    train_rows: int
    eval_rows: int
    too_long: dict[str, int]
    overlap: int  # eval prompts that are also trained on
    rendered_prompt: str
    prompt_tokens: dict[str, float]
    trials: list[Trial]


class CheckReport(BaseModel):
    spec_sha256: str
    model: str
    device: str
    dtype: str
    inference: str
    memory: Estimate
    gpu_memory: Estimate  # in bfloat16, whatever this machine has
    envs: list[EnvReport]


def check_config(config: Config) -> CheckReport:
    if config.islands and not config.island:
        spec = agreed_info(config, find_model(config.model, config.revision)).contracts.spec
        config = _with_data_at_hand(config)
    else:
        spec = algorithm_spec(config)
    plan = Plan(config)
    device = plan.device  # one that this machine lacks is an error, and not the warning below
    try:
        plan.require_backend()
    except UserError as error:  # a config is often checked on another machine than it runs on
        logger.warning("%s.", error)
    with closing(Runtime()) as runtime:
        try:
            runtime.wait(plan.setup(LocalFrozenHost(config.trainer, runtime.compute)))
        finally:
            runtime.wait(plan.aclose())
    return CheckReport(
        spec_sha256=spec.sha256,
        model=config.model,
        device=str(device),
        dtype=plan.dtype_name,
        inference=plan.inference.type,
        memory=estimate(plan, device, plan.dtype),
        gpu_memory=estimate(plan, torch.device("cuda"), torch.bfloat16),
        envs=[_report(env) for env in plan.envs.values()],
    )


def _with_data_at_hand(config: Config) -> Config:
    """Another site's files need not be here."""
    shared = launchers_view(config).envs
    envs = [
        env for env in config.envs if env in shared or (isinstance(env.data, str) and Path(env.data).exists())
    ]
    for env in config.envs:
        if env not in envs:
            logger.warning("The env %s is not checked; at its site, add --set island=NAME.", env.name)
    return with_envs(config, envs)


def _report(env: TrainEnv) -> EnvReport:
    measured = env.tasks[:: -(-len(env.tasks) // _MEASURED_PROMPTS)]
    lengths = [len(env.renderer.encode(task.prompt)) for task in measured]
    held_out = Counter(str(task.prompt) for task in env.eval_tasks)
    also_trained = held_out.keys() & (str(task.prompt) for task in env.tasks)
    return EnvReport(
        name=env.name,
        train_rows=len(env.tasks),
        eval_rows=len(env.eval_tasks),
        too_long=env.too_long,
        overlap=sum(held_out[prompt] for prompt in also_trained),
        rendered_prompt=env.renderer.render(env.tasks[0].prompt),
        prompt_tokens={"min": min(lengths), "median": median(lengths), "max": max(lengths)},
        trials=env.trials,
    )
