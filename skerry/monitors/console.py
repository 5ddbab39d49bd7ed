"""Progress on standard output: a bar on a terminal, and plain lines elsewhere."""

import sys
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import timedelta
from statistics import fmean
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from skerry.monitors.entries import main_figure
from skerry.records import EvalRecord, StepRecord, comparable
from skerry.store.status import Status
from skerry.terminal import command_line, one_line, show


class ConsoleMonitor:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._seconds: deque[float] = deque(maxlen=20)
        self._is_terminal = sys.stdout.isatty()
        # It is redrawn once a step: a thread that animates it would take time from the model's.
        self._bar = Progress(
            BarColumn(20), TextColumn("{task.description}", markup=False), auto_refresh=False
        )
        self._task = self._bar.add_task("", total=steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_bar()

    def log_start(self, run: str, step: int, reports_to: Mapping[str, str | None]) -> None:
        run = one_line(run)
        if step >= self._steps:
            show(f"{run} has already finished its {step} steps. Raise `steps` to go on.")
        else:
            show(
                f"{f'Resuming {run} after step {step}' if step else f'Starting {run}'} ({self._steps} steps)"
            )
        for name, where in reports_to.items():
            if where:
                show(f"  {name}: {one_line(where)}")

    def log_step(self, record: StepRecord) -> None:
        self._seconds.append(record.seconds)
        left = timedelta(seconds=round(fmean(self._seconds) * (self._steps - record.step)))
        rate = record.completion_tokens / record.seconds
        line = f"step {record.step}/{self._steps}  {main_figure(record)}  {rate:.0f} tokens/s  {left} left"
        if self._is_terminal:
            self._bar.update(self._task, completed=record.step, description=line)
            self._bar.start()
            self._bar.refresh()
        else:
            show(line)

    def log_evals(self, records: Sequence[EvalRecord]) -> None:
        for record in records:
            show(f"eval at step {record.step}, {record}")

    def log_summary(self, status: Status) -> None:
        self._stop_bar()
        show(f"Finished {status.step} steps.")
        if status.steps:
            show(f"  Last step: {main_figure(status.steps[-1])}")
        evals = comparable(status.evals)
        for env in dict.fromkeys(record.env for record in evals):
            first, *later = [f"{record.reward:.3f}" for record in evals if record.env == env]
            show(f"  {env}: held-out reward {' -> '.join([first, *later[-1:]])}")
        show(f"  Model: {one_line(str(status.model_uri))}")
        show(f"  See the run: {command_line('skerry', 'status', status.run)}")
        show("  Curves, samples and tasks: skerry ui")

    def _stop_bar(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
