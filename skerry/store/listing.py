"""The runs, sweeps and islands in a store. Sweeps and islands are imported only where there are some."""

from typing import Literal

from pydantic import BaseModel

from skerry.errors import UserError
from skerry.storage.location import Location, in_threads
from skerry.store.run_store import RunStore, State
from skerry.store.status import held_out_rewards, read_status

Kind = Literal["run", "sweep", "islands"]

_KINDS: tuple[Kind, ...] = ("run", "sweep", "islands")


class Entry(BaseModel):
    name: str
    run: str
    kind: Kind
    state: State | Literal["not running", "unreadable"]  # a sweep records no ending
    error: str | None = None
    step: int | None = None
    planned_steps: int | None = None
    reward: float | None = None  # of the last step
    eval_reward: float | None = None  # of the newest evaluation, over envs
    finished_trials: int | None = None


class Listing(BaseModel):
    store: str
    runs: list[Entry]


def kind_of(folder: Location) -> Kind | None:
    return next((kind for kind in _KINDS if (folder / f"{kind}.json").exists()), None)


def list_runs(store: Location) -> Listing:
    folders = [child for child in store.children() if not child.name.startswith(".")]
    return Listing(store=str(store), runs=[entry for entry in in_threads(_entry, folders) if entry])


def _entry(folder: Location) -> Entry | None:
    if (kind := kind_of(folder)) is None:
        return None
    entry = Entry(name=folder.name, run=str(folder), kind=kind, state="unreadable")
    try:
        {"run": _fill_run, "sweep": _fill_sweep, "islands": _fill_islands}[kind](entry)
    except (UserError, PermissionError) as error:  # one damaged run must not hide the others
        entry.error = str(error)
    return entry


def _fill_run(entry: Entry) -> None:
    status = read_status(RunStore(entry.run), with_metrics=False)
    entry.state, entry.error = status.state, status.error
    entry.step, entry.planned_steps = status.step, status.planned_steps
    entry.reward = status.steps[-1].reward if status.steps else None
    entry.eval_reward = next(reversed(held_out_rewards(status.evals).values()), None)


def _fill_sweep(entry: Entry) -> None:
    from skerry.store.sweep_store import SweepStore

    status = SweepStore(entry.run).status()
    entry.state = "running" if status.is_running else "not running"
    entry.finished_trials = sum(trial.objective is not None for trial in status.trials)


def _fill_islands(entry: Entry) -> None:
    from skerry.store.islands_status import read_islands_status
    from skerry.store.islands_store import IslandsStore

    status = read_islands_status(IslandsStore(entry.run))
    entry.state, entry.error, entry.step = status.state, status.error, status.step
    entry.reward = status.steps[-1].reward if status.steps else None
