"""A job that is a child process."""

import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from skerry.errors import OutOfStep, UserError
from skerry.jobs.job import JobState
from skerry.processes import Child

_FAILED, _ERROR = 2, "error: "
_GRACE_SECONDS = 20


@contextmanager
def reported_to_parent() -> Iterator[None]:
    """In the job's own process: end with the code and the line that mark an error as the user's to mend."""
    try:
        yield
    except (UserError, OutOfStep) as error:
        cause = error.__cause__ if isinstance(error, OutOfStep) else error
        if not isinstance(cause, UserError):
            raise
        print(_ERROR + " ".join(str(cause).split()), flush=True)
        sys.exit(_FAILED)


class ProcessJob:
    def __init__(
        self, command: Sequence[str], on_line: Callable[[str], object], env: Mapping[str, str] | None = None
    ) -> None:
        self._child = Child(
            command,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        self._error = self._last_line = ""
        self._reader = threading.Thread(target=self._read, args=[on_line], daemon=True)
        self._reader.start()

    def state(self) -> JobState:
        if (code := self._child.process.poll()) is None:
            return JobState("running")
        self._child.stop()  # its own children may hold the pipe open
        self._reader.join(5)
        if code == _FAILED and self._error:
            return JobState("failed", self._error)
        if code == 0:
            return JobState("finished")
        return JobState(
            "crashed", f"killed by signal {-code}" if code < 0 else f"exit code {code}: {self._last_line}"
        )

    def stop(self, patience_seconds: float = 0) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._child.process.wait(patience_seconds)
        self._child.stop(_GRACE_SECONDS)

    def _read(self, on_line: Callable[[str], object]) -> None:
        assert self._child.process.stdout is not None
        with self._child.process.stdout as lines:
            for line in filter(None, map(str.rstrip, lines)):
                self._last_line = line[:300]
                if line.startswith(_ERROR):
                    self._error = line.removeprefix(_ERROR)
                else:
                    on_line(line)
