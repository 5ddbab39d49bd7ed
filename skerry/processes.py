"""Child processes that cannot outlive this one."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any


def python_command(module: str, *arguments: object) -> list[str]:
    """-P keeps the user's working directory, with its own `random.py` or `tasks.py`, off the path."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def threads_for_each(processes: int) -> dict[str, str]:
    """The environment in which that many share this machine's cores, unless the user has said how."""
    share = max(1, (os.cpu_count() or 1) // processes)
    return {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(share))}


class Child:
    """A process in a group with a watchdog that kills the group when its pipe from this process closes.

    The kernel closes that pipe however we end, SIGKILL included, and the group takes in the child's own
    children. Being in another group, the child does not get the terminal's Ctrl-C either.
    """

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        watch = "trap '' HUP INT TERM; read _; kill -s KILL 0"
        self._watchdog = subprocess.Popen(["/bin/sh", "-c", watch], stdin=subprocess.PIPE, process_group=0)
        try:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, process_group=self._watchdog.pid, **options
            )
        except BaseException:
            self._watchdog.communicate()
            raise

    def stop(self, grace_seconds: float = 0) -> None:
        """Give the child that long to obey SIGTERM, then kill its whole group."""
        if self._watchdog.returncode is not None:
            return
        try:
            if grace_seconds:
                self.process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    self.process.wait(grace_seconds)
        finally:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._watchdog.communicate()
            self.process.wait()
