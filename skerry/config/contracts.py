"""What the islands of a run must agree on. None of it says anything about their tasks."""

from typing import Any, ClassVar, Literal

from pydantic import Field, model_serializer

from skerry.config.canonical import canonical, differences
from skerry.config.islands import OuterConfig, Role, Wire
from skerry.config.learning import AlgorithmConfig, FunctionConfig, GrpoConfig, IpoConfig, LossConfig
from skerry.config.schema import EnvConfig, LoraConfig, OptimizerConfig, SamplingConfig
from skerry.config.section import Section
from skerry.hashing import digest


class _Contract(Section):
    """It is stored and hashed without its defaults, so that a later release's new field changes nothing."""

    domain: ClassVar[str]
    version: int = 1  # a later one has to be written out, so this default never changes

    @model_serializer
    def _without_defaults(self) -> dict[str, Any]:
        return dict(canonical(self, drop_defaults=True))

    @property
    def sha256(self) -> str:
        return digest(self.domain, self.model_dump())


class EnvSpec(_Contract):
    domain = "env"
    algorithm: AlgorithmConfig = GrpoConfig()
    filters: list[FunctionConfig] = EnvConfig.model_fields["filters"].default
    sampling: SamplingConfig
    max_turns: int = 10
    max_episode_tokens: int | None = None


class AlgorithmSpec(_Contract):
    """How a run learns. A user's algorithm, loss or filter stands in it as `SOURCE_HASH:name`."""

    domain = "spec"
    loss: LossConfig = IpoConfig()
    max_policy_age: int = 0
    group_size: int = 8
    refill: bool = False
    retry_slots: int = 1
    envs: list[EnvSpec]  # the distinct ones, in the order of their hashes

    @property
    def sha256(self) -> str:
        return digest(self.domain, self.model_dump() | {"envs": [env.sha256 for env in self.envs]})


class IslandContract(_Contract):
    domain = "island"
    model_identity: str  # with its tokenizer
    revision: str | None = None
    architecture: str | None = None  # a hash, as is the next
    chat_template: str | None = None
    layout_sha256: str
    lora: LoraConfig | None = None
    optimizer: OptimizerConfig = OptimizerConfig()
    decay_steps: int | None = None
    dtype: str = "auto"
    spec_sha256: str


class SessionContract(_Contract):
    domain = "session"
    role: Role
    island_sha256: str
    spec_sha256: str
    roster: list[str] | None = None  # None in decoupled mode
    mode: Literal["strict", "decoupled"] = "strict"
    sync_every: int = 4
    wire: Wire = "float32"
    outer: OuterConfig = OuterConfig()
    fragments: int = 1
    quorum: int | None = None
    max_staleness: int = 8


class Contracts(Section):
    spec: AlgorithmSpec
    island: IslandContract
    sessions: list[SessionContract] = Field(min_length=1)

    @property
    def session(self) -> SessionContract:
        """The actor's. The critic's has the same settings."""
        return self.sessions[0]

    @property
    def sha256(self) -> str:
        return digest("contracts", [session.sha256 for session in self.sessions])

    def differences(self, other: "Contracts") -> list[str]:
        """Each field that differs, as `other`'s value and then this one's. A hash is the last resort."""
        if self.sha256 == other.sha256:
            return []
        found = list(differences(other._fields(), self._fields()))
        return [line for line in found if "_sha256:" not in line] or found

    def _fields(self) -> dict[str, Any]:
        session = canonical(self.session) | {"roles": [session.role for session in self.sessions]}
        return dict(canonical(self.spec) | canonical(self.island) | {"islands": session})
