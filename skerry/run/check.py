"""What `skerry check` finds out about a config without loading weights."""

from contextlib import closing
from statistics import median

from pydantic import BaseModel

from skerry.config.schema import Config
from skerry.envs.train_env import TrainEnv
from skerry.envs.trial import Trial
from skerry.run.plan import Plan
from skerry.run.runtime import Runtime
from skerry.trainer.trainer import micro_batch_tokens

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
    parameters: int
    device: str
    dtype: str
    state_gb: float  # weights, gradients and Adam's moments
    activations_gb: float
    checkpoint_gb: float
    envs: list[EnvReport]


def check_config(config: Config) -> CheckReport:
    plan = Plan(config)
    with closing(Runtime()) as runtime:
        try:
            runtime.wait(plan.setup())
        finally:
            runtime.wait(plan.aclose())
    envs = [_report(env) for env in plan.envs.values()]
    longest = max(report.prompt_tokens["max"] + plan.envs[report.name].sampling.max_tokens for report in envs)
    tokens = max(longest, micro_batch_tokens(config.trainer, plan.device))
    shape = plan.model.config.get_text_config()
    width = getattr(shape, "intermediate_size", None) or 4 * shape.hidden_size
    per_token = shape.num_hidden_layers * (12 * shape.hidden_size + 4 * width) * plan.dtype.itemsize
    parameters = plan.model.count_parameters()
    return CheckReport(
        spec_sha256=plan.resolve().spec_sha256(),
        model=config.model,
        parameters=parameters,
        device=str(plan.device),
        dtype=str(plan.dtype).removeprefix("torch."),
        state_gb=parameters * (16 if plan.dtype.itemsize == 4 else 18) / 1e9,
        activations_gb=tokens * per_token / 1e9,
        checkpoint_gb=parameters * 12 / 1e9,
        envs=envs,
    )


def _report(env: TrainEnv) -> EnvReport:
    measured = env.tasks[:: -(-len(env.tasks) // _MEASURED_PROMPTS)]
    lengths = [len(env.renderer.encode(task.prompt)) for task in measured]
    trained = {str(task.prompt) for task in env.tasks}
    return EnvReport(
        name=env.name,
        train_rows=len(env.tasks),
        eval_rows=len(env.eval_tasks),
        too_long=env.too_long,
        overlap=sum(str(task.prompt) in trained for task in env.eval_tasks),
        rendered_prompt=env.renderer.render(env.tasks[0].prompt),
        prompt_tokens={"min": min(lengths), "median": median(lengths), "max": max(lengths)},
        trials=env.trials,
    )
