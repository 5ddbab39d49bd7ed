"""A run's step records, evaluations and episodes."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import RootModel

from skerry.episodes import Group
from skerry.errors import Damaged, describe
from skerry.records import EvalRecord, StepRecord
from skerry.storage.documents import numbered, read_model, write_model
from skerry.storage.location import Location, in_threads
from skerry.store.episode_table import EPISODES, episode_rows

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

    def __init__(self, root: Location, require_writer: Callable[[], None]) -> None:
        self._compacted, self._require_writer = root / "metrics.parquet", require_writer
        self._steps, self._rollouts, self._evals = root / "steps", root / "rollouts", root / "evals"

    def steps(self, with_metrics: bool = True) -> list[StepRecord]:
        """The `metrics` of a long run take most of the time to read."""
        # Loose files first: one that a live run compacts meanwhile is then found in the compacted file.
        loose = in_threads(lambda entry: read_model(entry[1], StepRecord), numbered(self._steps))
        left_out = None if with_metrics else "metrics"
        rows = _read_table(self._compacted, left_out) if self._compacted.exists() else []
        compacted = [StepRecord.model_validate({"metrics": {}} | row) for row in rows]
        records = {record.step: record for record in [*compacted, *loose] if record}
        return [records[step] for step in sorted(records)]

    def evals(self) -> list[EvalRecord]:
        files = [file for _, file in numbered(self._evals) if file.name.endswith(".json")]
        found = in_threads(lambda file: read_model(file, _Evaluation), files)
        return [record for evaluation in found if evaluation for record in evaluation.root]

    def rollouts(self, step: int, tokens: bool = True) -> list[dict[str, Any]]:
        """`tokens` are the column `samples`, which takes most of the time to read."""
        return _read_table(self._rollouts / f"{step:06d}.parquet", None if tokens else "samples")

    def eval_rollouts(self, step: int, tokens: bool = True) -> list[dict[str, Any]]:
        return _read_table(self._evals / f"{step:06d}.parquet", None if tokens else "samples")

    def write_rollouts(self, step: int, groups: Sequence[Group]) -> None:
        self._write_table(self._rollouts / f"{step:06d}.parquet", episode_rows(step, groups), EPISODES)

    def write_step(self, record: StepRecord) -> None:
        self._require_writer()
        write_model(self._steps / f"{record.step:06d}.json", record)

    def write_evaluation(self, step: int, records: list[EvalRecord], groups: Sequence[Group]) -> None:
        self._write_table(self._evals / f"{step:06d}.parquet", episode_rows(step, groups), EPISODES)
        write_model(self._evals / f"{step:06d}.json", _Evaluation(records))

    def compact(self, through_step: int) -> None:
        """Gather the records up to a step into one file, and void everything after it."""
        records = [record.model_dump() for record in self.steps() if record.step <= through_step]
        self._write_table(self._compacted, records, _STEPS)
        later = [f for step, f in [*numbered(self._rollouts), *numbered(self._evals)] if step > through_step]
        in_threads(Location.remove, [*(file for _, file in numbered(self._steps)), *later])

    def _write_table(self, file: Location, rows: list[dict[str, Any]], schema: pa.Schema) -> None:
        buffer = pa.BufferOutputStream()
        pq.write_table(
            pa.Table.from_pylist(rows, schema), buffer, compression="zstd", write_page_checksum=True
        )
        self._require_writer()
        file.write_bytes(buffer.getvalue().to_pybytes())


def _read_table(file: Location, left_out: str | None) -> list[dict[str, Any]]:
    content = pa.BufferReader(file.read_bytes())
    try:
        with pq.ParquetFile(content, page_checksum_verification=True) as table:
            columns = [name for name in table.schema_arrow.names if name != left_out]
            rows = table.read(columns, use_threads=False).to_pylist()
            maps = [name for name in columns if pa.types.is_map(table.schema_arrow.field(name).type)]
            # Three times as fast as pyarrow's own `maps_as_pydicts`.
            return [row | {name: dict(row[name]) for name in maps} for row in rows]
    except (pa.ArrowException, OSError, ValueError) as error:
        raise Damaged(f"{file} is damaged ({describe(error)}); delete it to go on without it") from error
