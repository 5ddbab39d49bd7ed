"""The records through which islands and their syncer talk. They hold hashes and numbers, and no text."""

from math import prod
from typing import Literal
from uuid import uuid4

from pydantic import BaseModel, Field

from skerry.config.contracts import Contracts
from skerry.config.islands import Role
from skerry.config.schema import Config, LoraConfig
from skerry.hashing import digest
from skerry.records import EvalRecord, StepRecord
from skerry.storage.checksums import FileEntry
from skerry.store.checkpoints import FORMAT_VERSION
from skerry.store.run_store import State

Entries = dict[int, FileEntry]  # by the number of the part
Kind = Literal["weights", "outer", "broadcasts"]


class Part(BaseModel):
    """Tensors that travel end to end in one file."""

    role: Role
    fragment: int
    shapes: dict[str, list[int]]

    @property
    def size(self) -> int:
        return sum(map(prod, self.shapes.values()))


class IslandsInfo(BaseModel):
    format_version: int = FORMAT_VERSION
    id: str = Field(default_factory=lambda: str(uuid4()))
    contracts: Contracts
    parts: list[Part]

    @property
    def session_sha256(self) -> str:
        """Another run's differs, even under the same contracts."""
        return digest("run", [self.id, self.contracts.sha256])

    def parts_of(self, fragment: int | None) -> list[int]:
        return [number for number, part in enumerate(self.parts) if fragment in (None, part.fragment)]


class StartingModel(BaseModel):
    """What an export of the global weights starts from."""

    name: str
    revision: str | None
    commit: str | None
    lora: LoraConfig | None
    chat_template: str | None

    def revision_for(self, config: Config) -> str | None:
        """A hub model's branch may move on during a run."""
        return (
            self.commit if (config.model, config.revision) == (self.name, self.revision) else config.revision
        )


class SyncerRecord(BaseModel):
    """What may change from one start of the syncer to the next."""

    state: State = "running"
    error: str | None = None
    flow_run_id: str | None = None
    steps: int
    roster: list[str]
    private: list[str]  # the members that are to have stores of their own
    base: StartingModel
    experiment: str
    launches: dict[str, int] = {}  # the number of each island's newest job


class Push(BaseModel):
    id: str = ""
    session_sha256: str
    member: str
    step: int
    fragment: int
    base_round: int
    tokens: int  # trained since its last push of this fragment
    is_last: bool
    steps: list[StepRecord]  # those that no earlier push has reported
    files: Entries = {}
    time: float = 0


class Round(BaseModel):
    """Round 0 holds the starting weights. Each later one changes one fragment."""

    number: int
    previous_sha256: str
    fragment: int | None = None
    pushes: list[Push] = []
    shares: list[int] = []  # each push's weight in the mean
    broadcasts: Entries = {}
    # The whole state after it:
    weights: Entries
    outer: Entries = {}  # momentum, and what a lossy broadcast still owes
    heads: list[int]  # for each fragment, the round that wrote its files
    counts: list[int]  # for each fragment, its rounds so far
    settled: dict[str, list[int]] = {}  # for each member and fragment, the step of its last push
    kept_from: int = 0  # the pushes and bases of the rounds after this one are kept
    waits: dict[str, float] = {}  # seconds from when the syncer saw each member's push to the commit
    merge_seconds: float = 0

    def settled_step(self, member: str, fragment: int) -> int:
        return self.settled[member][fragment] if member in self.settled else 0


class Rejection(BaseModel):
    reason: str


class GlobalEval(EvalRecord):
    """An island's evaluation of the global weights of a round."""

    island: str
    round: int


class Member(BaseModel):
    state: State = "running"
    steps: int  # that it is to train
    checkpoint_step: int = 0
    replays_from: int = 0  # the round of the oldest checkpoint that it may fall back to
    evals: list[GlobalEval] = []


class Reading(BaseModel):
    """What an island is downloading: the broadcasts after a round, or that round's whole weights."""

    round: int
    is_whole: bool
