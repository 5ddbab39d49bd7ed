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
    """With d the merged change, the weights move by `lr` * (d + `momentum` * m)."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Before that, m becomes `momentum` * m + d."""


class MemberConfig(Section):
    """A bare string stands for its `name`."""

    name: Name
    """Its own run lives at `STORE/NAME/islands/MEMBER`."""
    envs: Annotated[list[Name], Field(min_length=1)] | None = None
    """The names of those that it trains on. All by default."""
    store: Annotated[str, Field(min_length=1)] | None = None
    """For its rollouts and checkpoints. By default they go to the shared one."""
    by_hand: bool = False
    """The syncer does not start it."""
    pool: PoolName | None = None
    """In a deployment's run. By default `placement.trainer.pool`."""
    groups_per_step: PositiveInt | None = None
    """Replaces the run's, as do the next three."""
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
    """When rounds are made, and who waits for them."""
    sync_every: PositiveInt = 4
    """Steps between two pushes of the same weights. With `dense` it is 1."""
    wire: Wire = "float32"
    """The format of pushes and broadcasts. Global weights stay float32."""
    outer: OuterConfig = OuterConfig()
    fragments: PositiveInt | None = None
    """Pieces of the weights, each of whole tensors. 4 by default. Only for `decoupled`, as are the next
    three."""
    quorum: PositiveInt | None = None
    """The pushes that a round needs. By default, those of half the live islands; one that has died or
    finished is not counted on."""
    grace_seconds: NonNegativeFloat = 10
    """How long a round that has its quorum waits for the others."""
    max_staleness: NonNegativeInt = 8
    """A push counts for nothing if its fragment has had more rounds than this since its base."""
    wait_minutes: PositiveFloat = 60
    """How long anyone waits for a round, the syncer or an absent island. The error names who is missing."""
    keep_rounds: Annotated[int, Field(ge=2)] = 2
    """Rounds of each fragment that are kept with all that an audit needs."""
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
