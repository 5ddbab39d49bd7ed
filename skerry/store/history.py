"""A run's step records, evaluations and episodes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import RootModel

from skerry.episodes import Group
from skerry.records import EvalRecord, StepRecord
from skerry.store.episode_table import EPISODES, episode_rows
from skerry.store.files import numbered, read_model, remove, write_atomically, write_model

_Evaluation = RootModel[list[EvalRecord]]
_STEPS = pa.schema(
    {
        "step": pa.int64(),
        "reward": pa.float64(),
        "seconds": pa.float64(),
        "completion_tokens": pa.int64(),
        "mismatch_kl": pa.float64(),
        "policy_version": pa.int64(),
        "metrics": pa.map_(pa.string(), pa.float64()),
    }
)


class History:
    """Each step's record is a small file until the next checkpoint moves it into `metrics.parquet`."""

    def __init__(self, root: Path) -> None:
        self._compacted = root / "metrics.parquet"
        self._steps, self._rollouts, self._evals = root / "steps", root / "rollouts", root / "evals"

    def steps(self) -> list[StepRecord]:
        # Loose files first: one that a live run compacts meanwhile is then found in the compacted file.
        loose = [read_model(path, StepRecord) for _, path in numbered(self._steps)]
        rows = _read_table(self._compacted) if self._compacted.exists() else []
        records = {
            record.step: record for record in [*map(StepRecord.model_validate, rows), *loose] if record
        }
        return [records[step] for step in sorted(records)]

    def evals(self) -> list[EvalRecord]:
        found = [read_model(path, _Evaluation) for _, path in numbered(self._evals) if path.suffix == ".json"]
        return [record for evaluation in found if evaluation for record in evaluation.root]

    def rollouts(self, step: int) -> list[dict[str, Any]]:
        return _read_table(self._rollouts / f"{step:06d}.parquet")

    def eval_rollouts(self, step: int) -> list[dict[str, Any]]:
        return _read_table(self._evals / f"{step:06d}.parquet")

    def write_rollouts(self, step: int, groups: Sequence[Group]) -> None:
        _write_table(self._rollouts / f"{step:06d}.parquet", episode_rows(step, groups), EPISODES)

    def write_step(self, record: StepRecord) -> None:
        write_model(self._steps / f"{record.step:06d}.json", record)

    def write_evaluation(self, step: int, records: list[EvalRecord], groups: Sequence[Group]) -> None:
        _write_table(self._evals / f"{step:06d}.parquet", episode_rows(step, groups), EPISODES)
        write_model(self._evals / f"{step:06d}.json", _Evaluation(records))

    def compact(self, through_step: int) -> None:
        """Gather the records up to a step into one file, and void everything after it."""
        records = [record.model_dump() for record in self.steps() if record.step <= through_step]
        _write_table(self._compacted, records, _STEPS)
        for _, path in numbered(self._steps):
            remove(path)
        for step, path in [*numbered(self._rollouts), *numbered(self._evals)]:
            if step > through_step:
                remove(path)


def _write_table(path: Path, rows: list[dict[str, Any]], schema: pa.Schema) -> None:
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, schema), buffer, compression="zstd")
    write_atomically(path, buffer.getvalue().to_pybytes())


def _read_table(path: Path) -> list[dict[str, Any]]:
    with pq.ParquetFile(path) as file:
        return file.read(use_threads=False).to_pylist(maps_as_pydicts="strict")
