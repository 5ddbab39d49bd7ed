"""Settings of islands."""

from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from skerry.config.inference import InferenceConfig
from skerry.config.placement import PlacementConfig, PoolName
from skerry.config.section import Section
from skerry.config.trainer import TrainerConfig
from skerry.config.validation import Name, require_distinct, with_default

Role = Literal["actor", "critic"]
Wire = Literal["float32", "bfloat16", "compressed"]

_DECOUPLED_KEYS = ("fragments", "quorum", "grace_seconds", "max_staleness")


class OuterConfig(Section):
    """Nesterov's momentum on the merged change. The default is the plain mean."""

    lr: PositiveFloat = 1.0
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0


class MemberConfig(Section):
    name: Name
    envs: Annotated[list[Name], Field(min_length=1)] | None = None
    """All by default."""
    store: Annotated[str, Field(min_length=1)] | None = None
    """For its rollouts and checkpoints. By default they go to the shared one."""
    by_hand: bool = False
    """The syncer does not start it."""
    pool: PoolName | None = None
    """In a deployment's run. By default `placement.trainer.pool`."""
    # These replace the run's.
    groups_per_step: PositiveInt | None = None
    trainer: TrainerConfig | None = None
    inference: InferenceConfig | None = None
    placement: PlacementConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return (
            {"name": value} if isinstance(value, str) else with_default(value, "inference", "type", "local")
        )


class IslandsConfig(Section):
    mode: Literal["strict", "dense", "decoupled"] = "strict"
    sync_every: PositiveInt = 4
    """Steps between two pushes of the same weights."""
    wire: Wire = "float32"
    outer: OuterConfig = OuterConfig()
    fragments: PositiveInt | None = None
    """4 by default."""
    quorum: PositiveInt | None = None
    """The pushes that a round needs. By default, those of half the live islands."""
    grace_seconds: NonNegativeFloat = 10
    """How long a round that has its quorum waits for the others."""
    max_staleness: NonNegativeInt = 8
    """A push counts for nothing if its fragment has had more rounds than this since its base."""
    wait_minutes: PositiveFloat = 60
    """For a strict round, for the syncer, or for an island that is started by hand."""
    keep_rounds: Annotated[int, Field(ge=2)] = 2
    """Of each fragment, with all that an audit needs."""
    checkpoint_rounds: PositiveInt = 8
    """An island checkpoints at least once in this many times `sync_every` steps."""
    members: list[MemberConfig] = Field(min_length=1)
    shared: str | None = None
    """The run that an island belongs to. skerry fills it in."""

    @model_validator(mode="before")
    @classmethod
    def _fill_dependent_defaults(cls, values: Any) -> Any:
        is_dense = isinstance(values, dict) and values.get("mode") == "dense"
        return {"sync_every": 1} | values if is_dense else values

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        require_distinct([member.name for member in self.members], "members")
        if self.mode == "dense" and self.sync_every != 1:
            raise ValueError("dense syncs at every step; for another sync_every, use mode = 'strict'")
        for key in _DECOUPLED_KEYS if self.is_strict else ():
            if getattr(self, key) != IslandsConfig.model_fields[key].default:
                raise ValueError(f"{key} needs mode = 'decoupled'")
        return self

    @property
    def is_strict(self) -> bool:
        return self.mode != "decoupled"

    def member(self, name: str | None) -> MemberConfig:
        return next(member for member in self.members if member.name == name)

    def require_fit(self, envs: Collection[str], island: str | None) -> None:
        names = [member.name for member in self.members]
        if island and island not in names:
            raise ValueError(f"island {island!r} is not one of islands.members ({', '.join(names)})")
        for member in self.members:
            if unknown := [env for env in member.envs or () if env not in envs]:
                raise ValueError(
                    f"island {member.name!r} names the env {unknown[0]!r}, which is not one of this "
                    f"config's ({', '.join(envs)})"
                )
