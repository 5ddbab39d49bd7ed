"""One env's settings, and the combinations of them that are refused."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from skerry.config.built_ins import with_built_in_named
from skerry.config.environments import GROUP_CHECK, EnvironmentConfig, SecRLEnvConfig
from skerry.config.inference import FrozenConfig, Url, VariableName
from skerry.config.learning import AlgorithmConfig, FunctionConfig, GrpoConfig, ImportPath
from skerry.config.section import Section
from skerry.config.sources import DataSource, TasksetData, source_kind
from skerry.config.validation import Name, require_distinct, type_of, with_default
from skerry.episodes import ENVIRONMENT

COMPARING = ("grpo", "rloo", "max_rl", "echo", "hierarchical_grpo")
_TURN_KEYS = ("max_turns", "max_episode_tokens", "timeout_seconds", "on_error", "max_concurrent", "isolate")

TopP = Annotated[float, Field(gt=0, le=1)]


class EnvSamplingConfig(Section):
    """Each replaces the run's, for this env."""

    max_tokens: PositiveInt | None = None
    """By default the run's."""
    temperature: PositiveFloat | None = None
    """By default the run's."""
    top_k: NonNegativeInt | None = None
    """By default the run's."""
    top_p: TopP | None = None
    """By default the run's."""
    source: FrozenConfig | None = None


class RendererConfig(Section):
    chat_template: bool | str = Field(True, union_mode="left_to_right")
    """True: the model's own, if it has one. False: plain text. Or a Jinja template's text."""
    template_kwargs: dict[str, JsonValue] = {}
    """For the chat template, such as `enable_thinking`."""
    tool_format: Literal["auto", "hermes"] = "auto"
    """`auto`: the template's own, and Hermes' where it has none."""


class _GraderArguments(Section):
    url: Url
    api_key_env: VariableName | None = None
    request_seconds: PositiveFloat = 30


class RewardConfig(FunctionConfig):
    """A bare string stands for its `function`."""

    weight: float = 1.0
    """Of its score in the episode's reward."""
    columns: dict[str, str] = {}
    """Keyword to column, where their names differ."""
    on_error: float | Literal["skip"] | None = None
    """The score of a sample on which the function raises or hangs. By default, or with `skip`, it is left
    out."""
    timeout_seconds: PositiveFloat = 60
    """For one call."""
    outage_seconds: NonNegativeFloat = 600
    """How long a service that it calls may be down."""
    max_concurrent: PositiveInt | None = None
    """Calls at a time. By default `reward_workers` limits them, or a judge's own `max_concurrent`."""
    judge: FrozenConfig | None = None
    """The model of `llm_judge`."""

    @model_validator(mode="after")
    def _check_built_ins(self) -> Self:
        if (self.function == "llm_judge") != (self.judge is not None):
            raise ValueError("the reward llm_judge, and no other, needs judge = { model = ... }")
        if self.function == "remote_grader":
            self._check_grader()
        return self

    def _check_grader(self) -> None:
        try:
            grader = _GraderArguments.model_validate(self.args)
        except ValidationError as error:  # without its input, which may be a key
            problem = error.errors()[0]
            raise ValueError(f"remote_grader's args.{problem['loc'][0]}: {problem['msg']}") from None
        if grader.request_seconds >= self.timeout_seconds:
            raise ValueError(
                f"remote_grader's args.request_seconds ({grader.request_seconds:g}) must be below "
                "timeout_seconds, or a grader that does not answer would count against the sample"
            )


class EnvConfig(Section):
    name: Name
    """Its name in metrics, messages and overrides."""
    data: DataSource
    """The tasks to train on: a file, local or on S3, or another source."""
    eval_data: DataSource | None = None
    """Held-out tasks, in the same forms."""
    prompt_column: str = "prompt"
    """Holds text or a list of messages."""
    prompt_template: str | None = None
    """Text with `{column}` fields. Replaces `prompt_column`."""
    system_prompt: str | None = None
    """For the rows that have no system message."""
    rewards: list[RewardConfig] = []
    """Their weighted sum is an episode's reward."""
    algorithm: AlgorithmConfig = GrpoConfig()
    """Turns a scored group into what is trained."""
    filters: list[FunctionConfig] = [FunctionConfig(function="zero_advantage", name="zero_advantage")]
    """Each judges a scored group in turn. By default none for `rae`, and its own for SecRLEnv."""
    ratio: PositiveFloat = 1.0
    """This env's share of the groups, relative to the others."""
    shuffle: bool = True
    """False takes the tasks in the file's order."""
    difficulty_pool: bool = False
    """Draw less often the tasks that were last too hard or too easy."""
    sampling: EnvSamplingConfig = EnvSamplingConfig()
    renderer_config: RendererConfig = RendererConfig()
    tools: list[ImportPath] = []
    """Functions that the model may call, or classes whose methods it may."""
    environment: EnvironmentConfig | None = None
    """Answers the model between its turns. A bare string stands for its `import_path`."""
    max_turns: PositiveInt = 10
    """Of an episode. This key and those after it need `tools` or an `environment`."""
    max_episode_tokens: PositiveInt | None = None
    """An agent's context, at most the model's. By default 4096 + `max_turns` * `max_tokens`."""
    timeout_seconds: PositiveFloat = 60
    """For `reset`, one `step`, or one turn's tool calls together."""
    on_error: float | None = None
    """The reward of an episode whose environment raises or hangs. By default it is left out."""
    max_concurrent: PositiveInt | None = None
    """Episodes that are open at a time. By default 256, and 32 for verifiers."""
    isolate: bool = True
    """Give each episode's tools or environment a process that can be killed. False: a thread of the
    driver."""

    @property
    def is_multi_turn(self) -> bool:
        return bool(self.tools or self.environment)

    @model_validator(mode="before")
    @classmethod
    def _fill_dependent_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = with_built_in_named(values, "algorithm", "skerry.algorithms")
        source = source_kind(values.get("data"))
        if isinstance(values.get("environment"), str):
            values = values | {"environment": {"import_path": values["environment"]}}
        if source == "<taskset>":
            values = with_default({"environment": {}} | values, "environment", "type", "verifiers")
        if source == "<reasoning_gym>":
            values = {"rewards": ["reasoning_gym"]} | values
        values = with_default(
            with_default(values, "algorithm", "type", "grpo"), "environment", "type", "custom"
        )
        if type_of(values.get("environment")) == "secrlenv":
            return {"filters": [GROUP_CHECK]} | values
        # rae's advantages are final only once the batch is, which is after the filters.
        return {"filters": []} | values if type_of(values.get("algorithm")) == "rae" else values

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        require_distinct([reward.name for reward in self.rewards], "rewards")
        if not self.rewards and not self.is_multi_turn and self.reward_user:
            raise ValueError(f"{self.reward_user} needs `rewards`")
        for problem in [*self._turn_conflicts(), *self._trust_conflicts()]:
            raise ValueError(problem)
        return self

    @property
    def reward_user(self) -> str | None:
        """A setting that cannot do without rewards."""
        needs = {
            self.algorithm.type: self.algorithm.type in (*COMPARING, "rae", "sao"),
            "eval_data": self.eval_data,
            "difficulty_pool": self.difficulty_pool,
        }
        return next((name for name, is_used in needs.items() if is_used), None)

    def _turn_conflicts(self) -> Iterator[str]:
        kind, environment = self.algorithm.type, type_of(self.environment)
        if self.tools and environment:
            yield "`tools` are an environment of their own, so set them or `environment`, not both"
        if {isinstance(source, TasksetData) for source in filter(None, [self.data, self.eval_data])} != {
            environment == "verifiers"
        }:
            yield "a verifiers environment, and no other, has data and eval_data like { taskset = ... }"
        if kind == "hierarchical_grpo" and environment not in ("custom", "verifiers"):
            yield "hierarchical_grpo needs an `environment` with a proposer and solvers"
        if self.is_multi_turn:
            if kind == "opsd":
                yield "opsd puts its demonstration before one prompt, so it cannot have several turns"
            if any(reward.name == ENVIRONMENT for reward in self.rewards):
                yield f"the environment's own reward is named {ENVIRONMENT!r}; give yours another `name`"
            return
        if kind == "echo":
            yield "echo learns to predict replies, so it needs `tools` or an `environment`"
        for key in _TURN_KEYS:
            if getattr(self, key) != EnvConfig.model_fields[key].default:
                yield f"{key} means nothing without `tools` or an `environment`"

    def _trust_conflicts(self) -> Iterator[str]:
        checks = [check.function for check in self.filters]
        if not isinstance(self.environment, SecRLEnvConfig):
            if GROUP_CHECK in checks:
                yield f"{GROUP_CHECK} needs environment = {{ type = 'secrlenv', ... }}"
        elif checks != [GROUP_CHECK] or self.filters[0].args:
            yield f"secrlenv's only filter is {GROUP_CHECK}, without args; leave `filters` out"
        elif self.rewards or self.on_error is not None:
            yield "secrlenv trains on signed outcomes alone, so it cannot have `rewards` or `on_error`"
