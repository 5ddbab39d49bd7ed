"""Settings of algorithms, losses and filters."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from skerry.config.inference import FrozenConfig
from skerry.config.section import Section

ImportPath = Annotated[str, Field(pattern=r".:\w")]


class _GroupRelative(Section):
    scale: Literal["none", "group", "batch"] = "none"
    """Divide advantages by the standard deviation of the group's rewards, or the env's in the step, plus
    1e-4."""
    length_penalty: bool = False
    """Take some reward from the group's longer episodes."""


class GrpoConfig(_GroupRelative):
    type: Literal["grpo"] = "grpo"


class EchoConfig(_GroupRelative):
    type: Literal["echo"] = "echo"
    weights: dict[Literal["tool", "user", "system"], NonNegativeFloat] = {"tool": 0.1}
    """The `ce` weight of the replies' bodies, by their role: `tool`, `user` or `system`."""


class RaeConfig(Section):
    type: Literal["rae"] = "rae"
    decay: Annotated[float, Field(ge=0, lt=1)] = 0.95
    """The share of a baseline that each episode leaves."""


class HierarchicalGrpoConfig(Section):
    type: Literal["hierarchical_grpo"] = "hierarchical_grpo"
    proposer: str = "proposer"
    """What the environment calls the role that sets tasks."""
    solver: str = "solver"
    """What it calls the role that solves them. Any other role is an error."""


class RlooConfig(Section):
    type: Literal["rloo"] = "rloo"


class MaxRlConfig(Section):
    type: Literal["max_rl"] = "max_rl"


class SftConfig(Section):
    type: Literal["sft"] = "sft"
    completion_column: str = "completion"
    """What is trained on where there is no `sampling.source`."""


class OpdConfig(Section):
    type: Literal["opd"] = "opd"
    teacher: FrozenConfig
    """Scores the policy's tokens."""


class OpsdConfig(Section):
    type: Literal["opsd"] = "opsd"
    demonstration_column: str = "demonstration"
    """Holds an expert's answer."""
    template: Annotated[str, Field(pattern=r"\{demonstration\}")] = (
        "An expert answered the next request like this:\n{demonstration}"
    )
    """Goes into the system message, and holds `{demonstration}`."""


class CriticConfig(Section):
    reward_range: tuple[float, float] = (0.0, 1.0)
    """A reward outside it is an error."""
    bins: Annotated[int, Field(ge=2)] = 51
    """Even parts of that range, which the critic's head scores."""
    sigma: PositiveFloat = 0.75
    """Of the Gaussian around the reward that it is trained towards, in bins."""
    updates: PositiveInt = 2
    """For each of the policy's."""
    lr_scale: PositiveFloat = 5.0
    """Times the policy's rate."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.reward_range[0] >= self.reward_range[1]:
            raise ValueError("reward_range is [lowest, highest]")
        return self


class SaoConfig(Section):
    type: Literal["sao"] = "sao"
    critic: CriticConfig = CriticConfig()


class CustomAlgorithmConfig(Section):
    type: Literal["custom"] = "custom"
    import_path: ImportPath
    """A subclass of `Algorithm`, as `file.py:Class` or `module:Class`."""
    args: dict[str, JsonValue] = {}
    """Keywords for it."""


AlgorithmConfig = Annotated[
    GrpoConfig
    | RlooConfig
    | MaxRlConfig
    | EchoConfig
    | RaeConfig
    | HierarchicalGrpoConfig
    | SftConfig
    | OpdConfig
    | OpsdConfig
    | SaoConfig
    | CustomAlgorithmConfig,
    Field(discriminator="type"),
]


class _Loss(Section):
    kl_tau: NonNegativeFloat = 0.0
    """The weight of the squared log ratio to the sampler."""
    kl_beta: NonNegativeFloat = 0.0
    """The weight of the KL to the starting model."""


class IpoConfig(_Loss):
    type: Literal["ipo"] = "ipo"
    epsilon: PositiveFloat = 0.3
    """A token is dropped if its probability is further than this from the sampler's."""


class DppoConfig(_Loss):
    type: Literal["dppo"] = "dppo"
    low: PositiveFloat = 0.2
    """How far a token's probability may fall, unless its advantage is positive."""
    high: PositiveFloat = 0.2
    """How far it may rise, if its advantage is positive."""


class IcepopConfig(_Loss):
    type: Literal["icepop"] = "icepop"
    low: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """A token is dropped below this ratio."""
    high: Annotated[float, Field(gt=1)] = 5.0
    """A token is dropped above this ratio."""


class ClipConfig(_Loss):
    type: Literal["clip"] = "clip"
    low: PositiveFloat = 0.2
    """The ratio is clipped at 1 - `low`."""
    high: PositiveFloat = 0.28
    """The ratio is clipped at 1 + `high`."""


class CispoConfig(_Loss):
    type: Literal["cispo"] = "cispo"
    cap: PositiveFloat = 5.0
    """The largest ratio that weighs a token."""


class GspoConfig(_Loss):
    type: Literal["gspo"] = "gspo"
    low: PositiveFloat = 3e-4
    """The sample's ratio is clipped at 1 - `low`."""
    high: PositiveFloat = 4e-4
    """The sample's ratio is clipped at 1 + `high`."""


class SaoLossConfig(_Loss):
    type: Literal["sao"] = "sao"
    low: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """A token is dropped at or below this ratio."""
    high: Annotated[float, Field(gt=1)] = 4.0
    """A token is dropped at or above this ratio."""


class CustomLossConfig(_Loss):
    type: Literal["custom"] = "custom"
    import_path: ImportPath
    """Gives each token's loss. As `file.py:function` or `module:function`."""
    args: dict[str, JsonValue] = {}
    """Keywords for it."""


LossConfig = Annotated[
    IpoConfig
    | DppoConfig
    | IcepopConfig
    | ClipConfig
    | CispoConfig
    | GspoConfig
    | SaoLossConfig
    | CustomLossConfig,
    Field(discriminator="type"),
]


class FunctionConfig(Section):
    """A bare string stands for its `function`."""

    function: str
    """`file.py:function`, `module:function` or a built-in's name."""
    name: str
    """Its name in metrics and messages. By default the function's."""
    args: dict[str, JsonValue] = {}
    """Constant keywords for the function."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if callable(value):
            raise ValueError("a config is stored and sent to workers, so name this as 'file.py:function'")
        value = {"function": value} if isinstance(value, str) else value
        if isinstance(value, dict):
            return {"name": str(value.get("function")).rpartition(":")[2], **value}
        return value
