"""A run's step records, evaluations and episodes."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import RootModel

from skerry.episodes import Group
from skerry.records import EvalRecord, StepRecord
from skerry.store.files import numbered, read_model, remove, write_atomically, write_model

_Evaluation = RootModel[list[EvalRecord]]
_NUMBERS, _TEXTS = pa.map_(pa.string(), pa.float64()), pa.map_(pa.string(), pa.string())
_STEPS = pa.schema(
    {
        "step": pa.int64(),
        "reward": pa.float64(),
        "seconds": pa.float64(),
        "completion_tokens": pa.int64(),
        "mismatch_kl": pa.float64(),
        "policy_version": pa.int64(),
        "metrics": _NUMBERS,
    }
)
_SAMPLE = pa.struct(
    {
        "prompt_ids": pa.list_(pa.int32()),
        "completion_ids": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
    }
)
_EPISODES = pa.schema(
    {
        "step": pa.int64(),
        "env": pa.string(),
        "draw": pa.int64(),
        "retry": pa.int64(),
        "place": pa.string(),
        "prompt": pa.string(),
        "completion": pa.string(),
        "truncated": pa.bool_(),
        "reward": pa.float64(),
        "advantage": pa.float64(),
        "rejected_by": pa.string(),
        "scores": _NUMBERS,
        "errors": _TEXTS,
        "extras": _TEXTS,
        "samples": pa.list_(_SAMPLE),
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
        _write_table(self._rollouts / f"{step:06d}.parquet", _episode_rows(step, groups), _EPISODES)

    def write_step(self, record: StepRecord) -> None:
        write_model(self._steps / f"{record.step:06d}.json", record)

    def write_evaluation(self, step: int, records: list[EvalRecord], groups: Sequence[Group]) -> None:
        _write_table(self._evals / f"{step:06d}.parquet", _episode_rows(step, groups), _EPISODES)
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


def _episode_rows(step: int, groups: Sequence[Group]) -> list[dict[str, Any]]:
    return [
        {
            "step": step,
            "env": group.draw.env,
            "draw": group.draw.number,
            "retry": group.draw.retry,
            "place": group.task.place,
            "prompt": p
            if isinstance(p := group.task.prompt, str)
            else json.dumps(p, ensure_ascii=False, default=str),
            "completion": episode.text,
            "truncated": episode.truncated,
            "reward": episode.reward,
            "advantage": episode.advantage,
            "rejected_by": group.rejected_by,
            "scores": episode.scores,
            "errors": episode.errors,
            "extras": episode.extras,
            "samples": [
                {"prompt_ids": s.prompt, "completion_ids": s.completion, "logprobs": s.sampler_logprobs}
                for s in episode.samples
            ],
        }
        for group in groups
        for episode in group.episodes
    ]


def _write_table(path: Path, rows: list[dict[str, Any]], schema: pa.Schema) -> None:
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, schema), buffer, compression="zstd")
    write_atomically(path, buffer.getvalue().to_pybytes())


def _read_table(path: Path) -> list[dict[str, Any]]:
    with pq.ParquetFile(path) as file:
        return file.read(use_threads=False).to_pylist(maps_as_pydicts="strict")
