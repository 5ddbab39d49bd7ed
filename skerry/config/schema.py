"""A run's settings, with their defaults, and the combinations that are refused."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from skerry.config.built_ins import with_built_in_named
from skerry.config.env import COMPARING, EnvConfig, RendererConfig, RewardConfig, TopP
from skerry.config.environments import SecRLEnvConfig
from skerry.config.inference import FrozenConfig, InferenceConfig, VllmConfig
from skerry.config.islands import IslandsConfig
from skerry.config.learning import CriticConfig, IpoConfig, LossConfig, SaoConfig
from skerry.config.monitors import MlflowConfig, PrimeConfig, WandbConfig
from skerry.config.placement import PlacementConfig
from skerry.config.section import Section
from skerry.config.sources import HubData
from skerry.config.sweep import SweepConfig
from skerry.config.trainer import TrainerConfig
from skerry.config.validation import Name, require_distinct, type_of, with_default

__all__ = [
    "CheckpointConfig",
    "Config",
    "EnvConfig",
    "EvalConfig",
    "HubData",
    "LoraConfig",
    "MlflowConfig",
    "OptimizerConfig",
    "RendererConfig",
    "RewardConfig",
    "SamplingConfig",
    "TrainerConfig",
]

Beta = Annotated[float, Field(ge=0, lt=1)]


class SamplingConfig(Section):
    """Sampler and trainer use the one distribution that these settings define."""

    max_tokens: PositiveInt
    """The longest completion, in tokens."""
    temperature: PositiveFloat = 1.0
    """Divides the logits, for sampler and trainer alike."""
    top_k: NonNegativeInt = 0
    """Sample only from this many of the likeliest tokens. 0 is off."""
    top_p: TopP = 1.0
    """Sample only from the likeliest tokens that hold this much probability. 1 is off."""
    source: FrozenConfig | None = None
    """A frozen model that samples in the policy's place."""


class OptimizerConfig(Section):
    lr: NonNegativeFloat = 1e-6
    """AdamW's learning rate. 1e-5 by default with LoRA."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """The decay rates of AdamW's two moments."""
    eps: PositiveFloat = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's decoupled weight decay."""
    clip: PositiveFloat = 1.0
    """The largest gradient norm."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` and `cosine` let the rate fall to 0 over `steps`."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises to `lr`."""


class LoraConfig(Section):
    rank: PositiveInt = 16
    """The rank of each adapter."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by alpha / rank. Twice the rank by default."""
    target_modules: Annotated[list[str], Field(min_length=1)] | None = None
    """The layers that get an adapter. All linear layers but the output's by default."""


class CheckpointConfig(Section):
    every_minutes: PositiveFloat = 10
    """The time between two checkpoints."""
    every_steps: PositiveInt | None = None
    """The steps between two checkpoints. Replaces `every_minutes`."""
    keep: PositiveInt = 2
    """The newest checkpoints to keep. The best by evaluation is kept as well."""


class EvalConfig(Section):
    every_steps: PositiveInt | None = None
    """Evaluate this often, besides before the first step and after the last."""
    samples: PositiveInt = 1
    """Completions for each held-out task. Above 1 needs a temperature."""
    pass_reward: float = 1.0
    """The reward from which a sample counts as correct in pass@k."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""
    top_k: NonNegativeInt = 0
    """As `sampling.top_k`, for evaluation."""
    top_p: TopP = 1.0
    """As `sampling.top_p`, for evaluation."""
    max_tokens: PositiveInt | None = None
    """The longest completion. By default as in training."""

    @model_validator(mode="after")
    def _check_samples_differ(self) -> Self:
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("greedy samples are all alike, so samples above 1 need a temperature")
        return self


class Config(Section):
    name: Name
    """The run lives at `STORE/NAME`. By default the config file's name."""
    model: Annotated[str, Field(min_length=1)]
    """A hub id, a folder or `s3://...`. Models that need remote code are refused."""
    revision: str | None = None
    """A branch, tag or commit of a hub model. By default its main branch."""
    store: Annotated[str, Field(min_length=1)] = "runs"
    """The folder or `s3://...` that holds runs."""
    cache: Annotated[str, Field(min_length=1)] | None = None
    """For model output that runs share. By default `.cache` in a store on S3, and else in SKERRY_HOME."""
    steps: PositiveInt
    """Optimizer steps."""
    groups_per_step: PositiveInt = 32
    """Tasks a step."""
    group_size: PositiveInt = 8
    """Episodes a task. 1 by default with `sao`."""
    seed: int = 0
    """Decides the order of tasks and every sampled token."""
    max_policy_age: NonNegativeInt = 0
    """How many versions old a trained rollout may be. From 1, sampling runs on while the trainer steps."""
    refill: bool = False
    """Draw new tasks in place of the groups that a filter skips."""
    refill_slots: NonNegativeInt | None = None
    """The most new draws a step. By default three times `groups_per_step`."""
    retry_slots: NonNegativeInt = 1
    """Times a step that a filter may ask for the same task again."""
    reward_workers: NonNegativeInt | None = None
    """Processes for an env's rewards; by default the cores, 2 to 8. 0 is in process, with no time limit."""
    sampling: SamplingConfig
    """How completions are sampled in training."""
    optimizer: OptimizerConfig = OptimizerConfig()
    """AdamW and its schedule."""
    loss: LossConfig = IpoConfig()
    """The loss on the policy's own tokens. `sao` by default if all envs use that algorithm."""
    lora: LoraConfig | None = None
    """Train low-rank adapters in place of all weights."""
    trainer: TrainerConfig = TrainerConfig()
    """Where and in what precision the trainer computes."""
    inference: InferenceConfig | None = None
    """The sampler. By default vLLM where there is a GPU and a `vllm` command, else the local engine."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    """When checkpoints are saved, and how many are kept."""
    eval: EvalConfig = EvalConfig()
    """How the held-out tasks are sampled and scored."""
    mlflow: MlflowConfig = MlflowConfig()
    """What goes to MLflow."""
    wandb: WandbConfig | None = None
    """Also report to Weights & Biases. Needs the extra `wandb`, and `WANDB_API_KEY`."""
    prime: PrimeConfig | None = None
    """Also report to Prime Intellect's platform. Needs the extra `prime`, and `PRIME_API_KEY`."""
    placement: PlacementConfig = PlacementConfig()
    """Whether trainer and sampler run in this process or on work pools."""
    sweep: SweepConfig | None = None
    """What `skerry sweep` searches. The other commands leave it aside."""
    islands: IslandsConfig | None = None
    """What `skerry islands` starts. Without `island`, the other commands leave it aside."""
    island: Name | None = None
    """Train as this member of `islands`."""
    envs: list[EnvConfig] = Field(min_length=1)
    """The sets of tasks to train on, each with its rewards and algorithm."""

    @model_validator(mode="before")
    @classmethod
    def _fill_dependent_defaults(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("lora") is not None:
            values = with_default({"optimizer": {}} | values, "optimizer", "lr", 1e-5)
        loss, envs = "ipo", values.get("envs") if isinstance(values, dict) else None
        if isinstance(envs, list) and {_algorithm_of(env) for env in envs} == {"sao"}:
            values, loss = {"group_size": 1, "loss": {}} | values, "sao"
        for monitor in ("mlflow", "wandb", "prime") if _is_private(values) else ():
            values = with_default({"mlflow": {}} | values, monitor, "samples", 0)
        values = with_built_in_named(values, "loss", "skerry.algorithms.losses")
        return with_default(with_default(values, "loss", "type", loss), "inference", "type", "local")

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        require_distinct([env.name for env in self.envs], "envs")
        for env in self.envs:
            for problem in self._conflicts(env):
                raise ValueError(f"env {env.name!r}: {problem}")
        if isinstance(self.inference, VllmConfig) and self.inference.sleep and self.max_policy_age:
            raise ValueError("a vLLM that sleeps cannot sample while the trainer steps (max_policy_age)")
        if len(self._critics) > 1:
            raise ValueError("a run has one critic, so all sao envs need the same algorithm.critic")
        if self.islands:
            self.islands.require_fit([env.name for env in self.envs], self.island)
        elif self.island:
            raise ValueError("`island` names a member of [islands], which this config lacks")
        return self

    @property
    def is_private(self) -> bool:
        """Whether this is an island with a store of its own, whose text must reach no shared place."""
        return _is_private(self.model_dump(include={"store", "island", "islands"}))

    @property
    def chat_template(self) -> str | None:
        """The one that replaces the model's own, if the envs agree on it."""
        first, *others = {env.renderer_config.chat_template for env in self.envs}
        return first if isinstance(first, str) and not others else None

    @property
    def critic(self) -> CriticConfig | None:
        return next(iter(self._critics), None)

    @property
    def _critics(self) -> set[CriticConfig]:
        return {env.algorithm.critic for env in self.envs if isinstance(env.algorithm, SaoConfig)}

    def _conflicts(self, env: EnvConfig) -> Iterator[str]:
        kind, sampling = env.algorithm.type, self.sampling_for(env)
        if kind in COMPARING and self.group_size == 1:
            yield f"{kind} compares the episodes of a group, so group_size must be at least 2"
        if sampling.source and kind not in ("sft", "custom"):
            yield f"{kind} needs samples from the live policy, so it cannot have a sampling.source"
        if isinstance(env.environment, SecRLEnvConfig):
            if self.max_policy_age:
                yield "secrlenv signs each outcome for its step, so max_policy_age must be 0"
            if self.refill:
                yield "secrlenv trains exactly the tasks that were drawn, so it cannot have refill"
        if env.environment and kind == "sft" and not sampling.source:
            yield "sft on a file's own completions plays no `environment`; remove it or set sampling.source"
        if isinstance(self.inference, VllmConfig) and self.needs_top_p_alone(env):
            yield "vLLM cannot say which tokens top_p kept; set top_k as well, or use the local engine"

    def sampling_for(self, env: EnvConfig) -> SamplingConfig:
        return self.sampling.model_copy(update={k: v for k, v in env.sampling if v is not None})

    def uses_live_policy(self, env: EnvConfig) -> bool:
        return env.algorithm.type != "sft" and self.sampling_for(env).source is None

    def needs_top_p_alone(self, env: EnvConfig) -> bool:
        sampling = self.sampling_for(env)
        return self.uses_live_policy(env) and sampling.top_p < 1 and not sampling.top_k


def _algorithm_of(env: Any) -> str:
    env = with_built_in_named(env, "algorithm", "skerry.algorithms")
    return str(type_of(env.get("algorithm"))) if isinstance(env, dict) else ""


def _is_private(values: Any) -> bool:
    islands = values.get("islands") if isinstance(values, dict) and values.get("island") else None
    shared = islands.get("shared") if isinstance(islands, dict) else None
    return bool(shared) and values.get("store") != f"{shared}/islands"
