"""One run's folder: its identity, its attempts, its single writer and its exported model."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal
from uuid import uuid4

from pydantic import BaseModel, Field

from skerry.config.canonical import ResolvedConfig
from skerry.errors import UserError, describe
from skerry.store.checkpoints import FORMAT_VERSION, Checkpoints
from skerry.store.files import numbered, read_model, remove, sync, write_model
from skerry.store.history import History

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


class _Exported(BaseModel):
    step: int


class RunStore:
    def __init__(self, location: str) -> None:
        if "://" in location:
            raise UserError(f"{location}: the run store must be a folder")
        self.root = Path(location).expanduser().absolute()
        self.checkpoints = Checkpoints(self.root / "checkpoints")
        self.history = History(self.root)

    def info(self) -> RunInfo | None:
        stored = read_model(self.root / "run.json", _Format)
        if stored and stored.format_version > FORMAT_VERSION:
            raise UserError(
                f"{self.root} has format {stored.format_version}, but this skerry reads up to "
                f"{FORMAT_VERSION}; upgrade skerry"
            )
        return read_model(self.root / "run.json", RunInfo)

    def require_info(self) -> RunInfo:
        if info := self.info():
            return info
        others = ", ".join(sorted(str(path.parent) for path in self.root.glob("*/run.json")))
        raise UserError(f"there is no run at {self.root}" + (f"; it holds these: {others}" if others else ""))

    def config(self) -> ResolvedConfig | None:
        return read_model(self.root / "config.json", ResolvedConfig)

    def last_attempt(self) -> Attempt | None:
        attempts = numbered(self.root / "attempts")
        return read_model(attempts[-1][1], Attempt) if attempts else None

    def model_uri(self, step: int) -> str | None:
        """The exported model, if it is that step's."""
        exported = read_model(self.root / "model.json", _Exported)
        is_there = exported and exported.step == step and (self.root / "model").is_dir()
        return str(self.root / "model") if is_there else None

    def has_model(self) -> bool:
        return (self.root / "model").exists()

    def has_writer(self) -> bool:
        try:
            with (self.root / "writer.lock").open("rb") as file:
                return not _try_lock(file, fcntl.LOCK_SH)
        except FileNotFoundError:
            return False

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Be the run's one writer. The kernel drops the lock when this process ends, however it ends."""
        lock = self.root / "writer.lock"
        if not self.info() and self.root.is_dir():
            ours = {lock.name, ".run.json.partial", ".DS_Store"}
            if foreign := sorted({path.name for path in self.root.iterdir()} - ours):
                raise UserError(
                    f"{self.root} is not a run, but holds {foreign[0]}; choose another name or store"
                )
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            file = lock.open("ab")
        except OSError as error:
            raise UserError(f"the store cannot be written to ({describe(error)})") from error
        with file:
            deadline = time.monotonic() + 1  # `has_writer` holds the lock for a moment
            while not _try_lock(file, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise UserError(
                        f"{self.root} is already running in another process; a run has one writer"
                    )
                time.sleep(0.02)
            yield

    def write_info(self, info: RunInfo) -> None:
        write_model(self.root / "run.json", info)

    def write_config(self, config: ResolvedConfig) -> None:
        write_model(self.root / "config.json", config)

    def write_attempt(self, attempt: Attempt) -> None:
        write_model(self.root / "attempts" / f"{attempt.number:06d}.json", attempt)

    def export(self, step: int, write: Callable[[Path], object]) -> None:
        partial, final = self.root / ".model.partial", self.root / "model"
        remove(partial)
        write(partial)
        for path in partial.iterdir():
            sync(path)
        remove(self.root / "model.json")
        remove(final)
        partial.rename(final)
        write_model(self.root / "model.json", _Exported(step=step))

    def clear(self) -> None:
        """Forget an untrained run's records and model."""
        remove(self.root / "model.json")
        remove(self.root / "model")
        self.history.compact(through_step=-1)


def _try_lock(file: IO[bytes], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
