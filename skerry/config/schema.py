"""Every setting, with its default and meaning."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)


def _check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.=+-]{0,99}", name):
        raise ValueError("use up to 100 letters, digits and . _ - = +, starting with a letter or digit")
    return name


def _require_distinct(names: list[str], what: str) -> None:
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"two {what} are named {min(repeated)!r}; give each its own `name`")


Name = Annotated[str, AfterValidator(_check_name)]
Beta = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class SamplingConfig(Section):
    max_tokens: PositiveInt
    """The longest completion."""
    temperature: PositiveFloat = 1.0
    """Used by sampler and trainer alike."""


class EnvSamplingConfig(Section):
    max_tokens: PositiveInt | None = None
    temperature: PositiveFloat | None = None


class OptimizerConfig(Section):
    lr: NonNegativeFloat = 1e-6
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.01
    clip: PositiveFloat = 1.0
    """The largest gradient norm."""


class IpoConfig(Section):
    type: Literal["ipo"] = "ipo"
    epsilon: PositiveFloat = 0.3
    """Tokens whose probability has moved further than this from the sampler's are dropped."""


class GrpoConfig(Section):
    type: Literal["grpo"] = "grpo"


class TrainerConfig(Section):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """For compute: bfloat16 on a GPU that has it, else float32. Master weights are always float32."""
    micro_batch_tokens: PositiveInt | None = None
    """Distinct tokens in one forward pass. It changes memory and speed, not the gradient."""
    max_mismatch_kl: PositiveFloat | None = None
    """Sampler and trainer may disagree this much before the run stops."""


class LocalInferenceConfig(Section):
    type: Literal["local"] = "local"
    max_sequences: PositiveInt = 256
    """Sequences decoded together."""
    cache_gb: PositiveFloat | None = None
    """Room for keys and values."""


class CheckpointConfig(Section):
    every_minutes: PositiveFloat = 10
    every_steps: PositiveInt | None = None
    """Replaces `every_minutes`."""
    keep: PositiveInt = 2
    """The newest checkpoints to keep. The best by evaluation is kept as well."""


class EvalConfig(Section):
    every_steps: PositiveInt | None = None
    temperature: NonNegativeFloat = 0.0
    max_tokens: PositiveInt | None = None


class MlflowConfig(Section):
    enabled: bool = True
    experiment: str = "skerry"
    samples: NonNegativeInt = 16
    """Episodes in the table of each step and evaluation."""


class HubData(Section):
    hub: str
    """A Hugging Face data set."""
    subset: str | None = None
    split: str | None = None
    revision: str | None = None


class RendererConfig(Section):
    chat_template: bool | str = Field(True, union_mode="left_to_right")
    """True: the model's own, if it has one. False: plain text. Or a Jinja template's text."""
    template_kwargs: dict[str, JsonValue] = {}


class RewardConfig(Section):
    function: str
    """`file.py:function`, `module:function` or a built-in's name."""
    name: str
    weight: float = 1.0
    args: dict[str, JsonValue] = {}
    """Constant keywords for the function."""
    columns: dict[str, str] = {}
    """Keyword to column, where their names differ."""
    on_error: float | Literal["skip"] | None = None
    """The score of a sample on which the function raises or hangs."""
    timeout_seconds: PositiveFloat = 60
    outage_seconds: NonNegativeFloat = 600
    max_concurrent: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if callable(value):
            raise ValueError("rewards run in worker processes, so name this one as 'file.py:function'")
        value = {"function": value} if isinstance(value, str) else value
        if isinstance(value, dict):
            return {"name": str(value.get("function")).rpartition(":")[2], **value}
        return value


class EnvConfig(Section):
    name: Name
    data: str | HubData
    eval_data: str | HubData | None = None
    prompt_column: str = "prompt"
    prompt_template: str | None = None
    """Text with `{column}` fields. Replaces `prompt_column`."""
    system_prompt: str | None = None
    rewards: list[RewardConfig] = Field(min_length=1)
    algorithm: GrpoConfig = GrpoConfig()
    filters: list[str] = ["zero_advantage"]
    ratio: PositiveFloat = 1.0
    """This env's share of the groups, relative to the others."""
    shuffle: bool = True
    sampling: EnvSamplingConfig = EnvSamplingConfig()
    renderer_config: RendererConfig = RendererConfig()

    @model_validator(mode="after")
    def _check_reward_names(self) -> Self:
        _require_distinct([reward.name for reward in self.rewards], "rewards")
        return self


class Config(Section):
    name: Name
    model: Annotated[str, Field(min_length=1)]
    """A hub id or a folder."""
    revision: str | None = None
    store: Annotated[str, Field(min_length=1)] = "runs"
    steps: PositiveInt
    groups_per_step: PositiveInt = 32
    group_size: PositiveInt = 8
    seed: int = 0
    refill: bool = False
    """Draw new tasks in place of the groups that a filter skips."""
    refill_slots: NonNegativeInt | None = None
    """New draws a step."""
    retry_slots: NonNegativeInt = 1
    """Times a step that a filter may ask for the same task again."""
    reward_workers: NonNegativeInt | None = None
    """Processes for an env's rewards. 0 runs them in process, with no time limit."""
    sampling: SamplingConfig
    optimizer: OptimizerConfig = OptimizerConfig()
    loss: IpoConfig = IpoConfig()
    trainer: TrainerConfig = TrainerConfig()
    inference: LocalInferenceConfig = LocalInferenceConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    mlflow: MlflowConfig = MlflowConfig()
    envs: list[EnvConfig] = Field(min_length=1)

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        _require_distinct([env.name for env in self.envs], "envs")
        if self.group_size == 1:
            raise ValueError("grpo compares the episodes of a group, so group_size must be at least 2")
        return self

    def sampling_for(self, env: EnvConfig) -> SamplingConfig:
        return self.sampling.model_copy(update=env.sampling.model_dump(exclude_none=True))
