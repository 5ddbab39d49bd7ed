"""The tasks of one file or data set."""

from dataclasses import dataclass

from skerry.config.parsing import BROKEN_TEXT, is_broken_text
from skerry.data.columns import column_key
from skerry.episodes import Task
from skerry.errors import UserError
from skerry.hashing import digest


@dataclass
class TaskSet:
    name: str
    tasks: list[Task]
    columns: dict[str, str]  # each column's key, to its spelling in the source

    def require_column(self, column: str, needed_by: str) -> str:
        if column_key(column) not in self.columns:
            found = ", ".join(map(repr, self.columns.values()))
            raise UserError(f"{self.name} has no column {column!r}, which {needed_by} needs; it has {found}")
        return column_key(column)

    def require_values(self, column: str, needed_by: str) -> None:
        key = self.require_column(column, needed_by)
        for task in self.tasks:
            value = task.columns.get(key)
            if value is None or value != value or isinstance(value, list | dict) or not str(value).strip():
                raise UserError(
                    f"{self.name} {task.place}: {needed_by} needs text or a number in column "
                    f"{self.columns[key]!r}, not {repr(value)[:60]}"
                )
            if isinstance(value, str) and is_broken_text(value):
                raise UserError(f"{self.name} {task.place}: column {self.columns[key]!r} {BROKEN_TEXT}")

    def fingerprint(self) -> str:
        rows = digest("rows", [repr(sorted(task.columns.items())) for task in self.tasks])
        return f"{len(self.tasks)} rows {rows[:16]}"
