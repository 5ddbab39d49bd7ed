"""One run's folder: its identity, its attempts, its single writer and its exported model."""

from asyncio import CancelledError
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Literal
from uuid import uuid4

from pydantic import BaseModel, Field

from skerry.errors import UserError, describe
from skerry.storage.documents import numbered, read_model, write_model
from skerry.storage.location import Location
from skerry.storage.locks import LOCK_NAMES, Lock, lock_on
from skerry.store.checkpoints import FORMAT_VERSION, Checkpoints
from skerry.store.history import History

if TYPE_CHECKING:
    from skerry.config.canonical import ResolvedConfig

State = Literal["running", "stopped", "failed", "finished"]


class Origin(BaseModel):
    """The checkpoint that a run was forked from."""

    run: str
    id: str
    step: int
    policy_version: int


class RunInfo(BaseModel):
    format_version: int = FORMAT_VERSION
    id: str = Field(default_factory=lambda: str(uuid4()))
    origin: Origin | None = None


class Attempt(BaseModel):
    number: int
    state: State = "running"
    flow_run_id: str | None = None
    error: str | None = None


class _Format(BaseModel):
    format_version: int


class Exported(BaseModel):
    step: int


class RunStore:
    def __init__(self, location: str | Location) -> None:
        self.root = Location(location)
        self._lock = lock_on(self.root)
        self.checkpoints = Checkpoints(self.root / "checkpoints", self._lock.require)
        self.history = History(self.root, self._lock.require)

    def info(self) -> RunInfo | None:
        require_readable(self.root / "run.json")
        return read_model(self.root / "run.json", RunInfo)

    def require_info(self) -> RunInfo:
        if info := self.info():
            return info
        others = ", ".join(
            str(child) for child in self.root.children()[:100] if (child / "run.json").exists()
        )
        raise UserError(f"there is no run at {self.root}" + (f"; it holds these: {others}" if others else ""))

    def config(self) -> "ResolvedConfig | None":
        from skerry.config.canonical import ResolvedConfig  # keeps `skerry status` quick

        return read_model(self.root / "config.json", ResolvedConfig)

    def last_attempt(self) -> Attempt | None:
        attempts = numbered(self.root / "attempts")
        return read_model(attempts[-1][1], Attempt) if attempts else None

    def model_uri(self, step: int) -> str | None:
        """The exported model, if it is that step's."""
        exported = read_model(self.root / "model.json", Exported)
        is_there = exported and exported.step == step and self.has_model()
        return str(self.root / "model") if is_there else None

    def has_model(self) -> bool:
        return (self.root / "model").exists()

    def has_writer(self) -> bool:
        return self._lock.has_holder()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Be the run's one writer."""
        with claimed(self.root, self._lock, "run", "run.json"):
            yield

    def write_info(self, info: RunInfo) -> None:
        self._write("run.json", info)

    def write_config(self, config: "ResolvedConfig") -> None:
        self._write("config.json", config)

    def write_attempt(self, attempt: Attempt) -> None:
        self._write(f"attempts/{attempt.number:06d}.json", attempt)

    def export(self, step: int, write: Callable[[Location], object]) -> None:
        replace_model(self.root, self._lock, step, write)

    def void_after(self, step: int) -> None:
        """A later model stays until it is replaced, but will not pass for that of the repeated step."""
        self.checkpoints.keep_only([kept for kept in self.checkpoints.steps() if kept <= step])
        self.history.compact(through_step=step)
        if (exported := read_model(self.root / "model.json", Exported)) and exported.step > step:
            (self.root / "model.json").remove()

    def remove_weights(self) -> None:
        self._lock.require()
        (self.root / "model.json").remove()
        (self.root / "model").remove()
        self.checkpoints.keep_only([])

    def _write(self, name: str, value: BaseModel) -> None:
        self._lock.require()
        write_model(self.root / name, value)


def unmasked(error: BaseException) -> BaseException:
    """A signal can come anywhere, and code that it has broken off may then fail as it cleans up.

    Prefect's does, while it sets a task up.
    """
    first = error.__context__
    is_signal = not isinstance(first, Exception | CancelledError | GeneratorExit | SystemExit)
    return first if first and is_signal and not isinstance(error, UserError) else error


def ending(error: BaseException) -> tuple[State, str | None]:
    """The state and the message to record for a start that this has ended."""
    if not isinstance(unmasked(error), Exception):
        return "stopped", None
    return "failed", str(error) if isinstance(error, UserError) else describe(error)


def replace_model(root: Location, lock: Lock, number: int, write: Callable[[Location], object]) -> None:
    """`model.json` names the step or round of `model/`, and is absent while that is being written."""
    lock.require()
    (root / "model.json").remove()
    write(root / "model")
    lock.require()
    write_model(root / "model.json", Exported(step=number))


@contextmanager
def claimed(root: Location, lock: Lock, kind: str, marker: str) -> Iterator[None]:
    """Hold a folder that the file `marker` shows to be ours. One of the user's is never taken over."""
    with ExitStack() as stack:
        try:
            names = [child.name for child in root.children()]
            foreign = [name for name in names if name not in LOCK_NAMES and not name.startswith(".")]
            if foreign and marker not in names:
                raise UserError(
                    f"{root} is not a {kind}, but holds {foreign[0]}; choose another name or store"
                )
            stack.enter_context(lock.held())
        except ConnectionError:  # an outage, which may pass
            raise
        except OSError as error:
            raise UserError(f"the store {root.parent} cannot be written to ({describe(error)})") from error
        yield


def require_readable(file: Location) -> None:
    stored = read_model(file, _Format)
    if stored and stored.format_version > FORMAT_VERSION:
        raise UserError(
            f"{file.parent} has format {stored.format_version}, but this skerry reads up to "
            f"{FORMAT_VERSION}; upgrade skerry"
        )


def newest_checkpoint(root: Location) -> int:
    return max(RunStore(root).checkpoints.steps(), default=0)
