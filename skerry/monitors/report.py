"""A run on one page of Markdown: its progress, links, curve, and best and worst samples."""

import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from skerry.config.schema import Config
from skerry.monitors.chart import Curve, chart
from skerry.monitors.entries import Entry, main_figure, step_entry
from skerry.monitors.samples import shown_episode
from skerry.records import EvalRecord, StepRecord, comparable
from skerry.store.run_store import RunStore
from skerry.terminal import printable

_SAMPLES, _CELL_CHARACTERS = 3, 600


class Report:
    """One thread may add records while another makes the page."""

    def __init__(self, store: RunStore, config: Config) -> None:
        self._store, self._config = store, config
        self._curves: dict[str, list[tuple[float, float]]] = {"reward": [], "loss": []}
        self._last: StepRecord | None = None
        self.evals = store.history.evals()
        for record in store.history.steps():
            self.add(record)

    def add(self, record: StepRecord) -> None:
        for name, value in (("reward", record.reward), ("loss", record.metrics.get("loss"))):
            self._curves[name] += [] if value is None else [(record.step, value)]
        self._last = record

    @property
    def percent(self) -> float:
        return min(100, 1000 * self._last.step // self._config.steps / 10) if self._last else 0

    def headline(self, state: str) -> str:
        if not (last := self._last):
            return f"{state}, before its first step"
        return f"{state}, step {last.step} of {self._config.steps}, {main_figure(last)}"

    def page(self, state: str, links: Mapping[str, str]) -> str:
        evals, last = comparable(list(self.evals)), self._last
        lines = [f"<b>{as_text(self._config.name)}</b>: {self.headline(state)}", *_held_out(evals)]
        lines += [" &middot; ".join(link(name, url) for name, url in links.items())] if links else []
        blocks = [f"<p>{'<br>'.join(lines)}</p>", *self._chart(evals)]
        # Whoever keeps samples out of MLflow does not want them in Prefect either.
        if last and self._config.mlflow.samples and not self._config.is_private:
            blocks += _extremes(step_entry(self._store, last))
        return "\n\n".join(blocks)

    def _chart(self, evals: Sequence[EvalRecord]) -> list[str]:
        name = "loss" if self._curves["loss"] and not self._curves["reward"] else "reward"
        curves: dict[str, Curve] = {f"training {name}": list(self._curves[name])}
        for env in dict.fromkeys(record.env for record in evals) if name == "reward" else ():
            curves[f"held-out, {env}"] = [(r.step, r.reward) for r in evals if r.env == env]
        image = b64encode(chart(curves, self._config.steps).encode()).decode()
        return [f'<img alt="The {name} by step" src="data:image/svg+xml;base64,{image}">'] if image else []


def as_text(text: str) -> str:
    """For a block of HTML, in which Markdown means nothing. Such a block ends only at an empty line."""
    spaced = re.sub(r"(?m)(?<= ) |^ ", "&nbsp;", escape(printable(text)).expandtabs(4))
    return spaced.replace("\n", "<br>")


def link(name: str, url: str) -> str:
    return f'<a href="{escape(url)}">Open in {escape(name)}</a>'


def _held_out(evals: Sequence[EvalRecord]) -> list[str]:
    lines = []
    for env in dict.fromkeys(record.env for record in evals):
        first, *later = [f"{r.reward:.3f} at step {r.step}" for r in evals if r.env == env]
        lines.append(f"Held-out reward on {as_text(env)}: {' &rarr; '.join([first, *later[-1:]])}")
    return lines


def _extremes(entry: Entry) -> list[str]:
    distinct = {
        (row["env"], row["prompt"], row["completion"], row["reward"]): row for row in entry.episodes()
    }
    ranked = sorted(
        (row for row in distinct.values() if row["reward"] is not None), key=lambda r: -r["reward"]
    )
    best = ranked[: min(_SAMPLES, (len(ranked) + 1) // 2)]
    worst = ranked[len(best) :][::-1][:_SAMPLES]
    tables = {"Best": best, "Worst": worst}
    return [
        f"### {kind} samples of step {entry.step}\n\n{_table(rows)}" for kind, rows in tables.items() if rows
    ]


def _table(episodes: Sequence[dict[str, Any]]) -> str:
    rows = [("th", ["Reward", "Env", "Prompt", "Completion"])]
    for row in map(shown_episode, episodes):
        reply = row.get("conversation") or row["completion"]
        rows.append(("td", [f"{row['reward']:.3f}", row["env"], row["prompt"], reply]))
    head, *body = [
        f"<tr>{''.join(f'<{tag}>{as_text(_cut(c))}</{tag}>' for c in row)}</tr>" for tag, row in rows
    ]
    return f"<table><thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"


def _cut(text: str) -> str:
    """Both ends stay, since the last holds the question or the answer."""
    half = _CELL_CHARACTERS // 2
    if len(text) <= _CELL_CHARACTERS:
        return text
    return f"{text[:half]} [{len(text) - 2 * half:,} more characters] {text[-half:]}"
