"""What `skerry status` finds in a folder, and its text. Only what that folder needs is imported."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from pydantic import BaseModel

from skerry.cli.curve import draw_curve, figure
from skerry.episodes import readable
from skerry.errors import UserError
from skerry.records import StepRecord, best_step
from skerry.storage.location import Location
from skerry.store.listing import Entry, Listing, kind_of, list_runs
from skerry.store.run_store import RunStore
from skerry.store.status import Status, held_out_rewards, read_status
from skerry.store.step_groups import StepGroups, StoredEpisode, read_groups
from skerry.terminal import command_line, one_line, printable

if TYPE_CHECKING:
    from skerry.store.islands_status import IslandsStatus
    from skerry.store.sweep_store import SweepStatus

_SHOWN_STEPS = 10
_SHOWN_EVALS = 3  # the newest, beside the first and the best
_WIDEST = 100


def report_status(folder: Location, step: int | str | None, as_json: bool) -> str:
    def report(found: BaseModel, describe: Callable[..., list[str]]) -> str:
        return json.dumps(found.model_dump()) if as_json else "\n".join(describe(found))

    kind = kind_of(folder)
    if kind is None:
        listing = list_runs(folder)
        if not listing.runs:
            hint = f"; {_suggest(folder.parent)} lists those beside it" if _has_runs(folder.parent) else ""
            raise UserError(f"there is no run at {folder}, nor any in it{hint}")
        if step is not None:
            raise UserError(f"--step needs one run, such as {listing.runs[0].run}, but {folder} is a store")
        return report(listing, _describe_listing)
    if kind == "run":
        if step is not None:
            return report(
                read_groups(RunStore(folder), None if step == "last" else int(step)), _describe_groups
            )
        status = read_status(RunStore(folder), with_metrics=as_json)
        if not (as_json or _rewards(status.steps)):  # its loss is drawn instead
            status = read_status(RunStore(folder))
        return report(status, _describe_run)
    if step is not None:
        inside = _suggest(folder / ("runs" if kind == "sweep" else "islands"))
        raise UserError(f"--step needs one of the runs inside {folder}; {inside} lists them")
    if kind == "sweep":
        from skerry.store.sweep_store import SweepStore

        return report(SweepStore(folder).status(), _describe_sweep)
    from skerry.store.islands_status import read_islands_status
    from skerry.store.islands_store import IslandsStore

    return report(read_islands_status(IslandsStore(folder)), _describe_islands)


def _has_runs(folder: Location) -> bool:
    """The folder above a bucket, or one that is closed to this user, has none to suggest."""
    try:
        return any(map(kind_of, folder.children()[:100]))
    except (UserError, OSError):
        return False


def _suggest(folder: Location) -> str:
    return f"`{command_line('skerry', 'status', folder)}`"


def _describe_run(status: Status) -> list[str]:
    planned = f" of {status.planned_steps}" if status.planned_steps else ""
    lines = [f"{one_line(status.run)}: {status.state} at step {status.step}{planned}"]
    lines += [f"error: {one_line(status.error)}"] if status.error else []
    held_out = held_out_rewards(status.evals)
    lines += _curve(status.steps, held_out)
    lines += _table(
        ">step >reward >seconds >tokens >mismatch_kl",
        [
            [
                *(r.step, figure(r.reward), f"{r.seconds:.1f}", r.completion_tokens),
                "none" if r.mismatch_kl is None else f"{r.mismatch_kl:.1e}",
            ]
            for r in status.steps[-_SHOWN_STEPS:]
        ],
    )
    evaluated = sorted({record.step for record in status.evals})
    shown = {*evaluated[:1], best_step(status.evals, after=0), *evaluated[-_SHOWN_EVALS:]}
    lines += [
        f"eval at step {record.step}, {one_line(str(record))}"
        for record in status.evals
        if record.step in shown
    ]
    if not shown.issuperset(evaluated):
        lines.append(f"(the first, best and newest of {len(evaluated)} evaluations; --json has all)")
    lines.append(f"checkpoints: {', '.join(map(str, status.checkpoints)) or 'none'}")
    lines.append(f"model: {one_line(status.model_uri or 'not exported yet')}")
    if status.steps:
        lines.append(f"samples: {command_line('skerry', 'status', status.run, '--step', status.step)}")
    return lines


def _rewards(steps: Sequence[StepRecord]) -> dict[int, float]:
    return {record.step: record.reward for record in steps if record.reward is not None}


def _curve(steps: Sequence[StepRecord], held_out: Mapping[int, float]) -> list[str]:
    if rewards := _rewards(steps):
        title, series = (
            "reward: * in training" + ", o held out" * bool(held_out),
            {"*": rewards, "o": held_out},
        )
    else:
        title, series = "loss", {"*": {r.step: r.metrics["loss"] for r in steps if "loss" in r.metrics}}
    lines = draw_curve(series, min(shutil.get_terminal_size().columns, _WIDEST))
    return ["", title, *lines, ""] if lines else []


def _describe_listing(listing: Listing) -> list[str]:
    def cells(entry: Entry) -> list[object]:
        done = "/".join(str(number) for number in (entry.step, entry.planned_steps) if number is not None)
        if entry.finished_trials is not None:
            done = f"{entry.finished_trials} trial{'s' * (entry.finished_trials != 1)}"
        rewards = ["" if value is None else figure(value) for value in (entry.reward, entry.eval_reward)]
        return [entry.name, entry.kind, entry.state, done, *rewards]

    return [
        f"{one_line(listing.store)}:",
        *_table("<name <kind <state >done >reward >held-out", [cells(entry) for entry in listing.runs]),
        *(one_line(f"error in {entry.name}: {entry.error}") for entry in listing.runs if entry.error),
    ]


def _describe_groups(found: StepGroups) -> list[str]:
    lines = [f"{one_line(found.run)}: step {found.step}"]
    for number, group in enumerate(found.groups, 1):
        notes = [f"env {group.env}", group.place, *[f"retry {group.retry}"] * bool(group.retry)]
        notes += [f"not trained ({group.rejected_by})"] if group.rejected_by else []
        lines += ["", one_line(f"group {number} of {len(found.groups)}: {', '.join(notes)}")]
        lines += [*_quoted("prompt", group.prompt), f"{'reward':>10} {'advantage':>10}"]
        for episode in group.episodes:
            text = readable(episode.messages) if episode.messages else episode.completion
            lines += _quoted(f"{figure(episode.reward):>10} {figure(episode.advantage, '+'):>10}", text)
            lines += [f"{'':>21}   ({one_line('; '.join(notes))})"] if (notes := _notes(episode)) else []
    return lines


def _notes(episode: StoredEpisode) -> list[str]:
    scores = episode.scores if len(episode.scores) > 1 else {}
    return [
        *[f"agent {episode.agent}"] * bool(episode.agent),
        *["cut off"] * episode.truncated,
        *[f"ended as {episode.ending}"] * (episode.ending not in (None, "completed")),
        *(f"{name} {figure(score)}" for name, score in scores.items()),
        *(f"{name} {text}" for name, text in [*episode.errors.items(), *episode.extras.items()]),
    ]


def _quoted(label: str, text: str) -> list[str]:
    """Each of the text's lines stands behind a bar, so that none can pass for a row of figures."""
    lines = printable(text).split("\n")
    return [f"{'' if number else label:>21} | {line}" for number, line in enumerate(lines)]


def _describe_sweep(status: "SweepStatus") -> list[str]:
    from skerry.monitors.trials import describe_best, describe_trial

    trials = [describe_trial(trial, status.objective) for trial in status.trials]
    state = "running" if status.is_running else "not running"
    return [f"{one_line(status.sweep)}: a sweep, {state}", *trials, describe_best(status)]


def _describe_islands(status: "IslandsStatus") -> list[str]:
    from skerry.monitors.rounds import describe_outcome, describe_round

    rounds = map(describe_round, status.rounds[-_SHOWN_STEPS:])
    return [*_curve(status.steps, {})[1:], *rounds, describe_outcome(status)]


def _table(header: str, rows: Sequence[Sequence[object]]) -> list[str]:
    """Each word of `header` is a column's title, after `<` or `>` for its alignment."""
    columns = header.split()
    texts = [[column[1:] for column in columns], *([one_line(str(cell)) for cell in row] for row in rows)]
    styles = [f"{column[0]}{max(len(row[at]) for row in texts)}" for at, column in enumerate(columns)]
    return [f"  {'  '.join(map(format, row, styles))}".rstrip() for row in texts] if rows else []
