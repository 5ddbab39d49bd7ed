"""The process that imports a user's environment once, and forks a copy of itself for each episode."""

import inspect
import os
import random
import signal
import socket
import sys
from asyncio import CancelledError
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any, Literal

from skerry.envs.interface import CheckedEnvironment, Misuse
from skerry.envs.tools import Toolbox, ToolEnvironment
from skerry.errors import UserError
from skerry.rewards.channel import WorkerEnd
from skerry.user_code import describe_with_line, import_object, source_file

Report = tuple[Literal["answer", "error", "misuse", "closed"], Any]


class EnvironmentCode:
    """Imported and checked."""

    def __init__(self, tools: list[str], import_path: str | None, args: dict[str, Any]) -> None:
        self.arguments = tools, import_path, args
        self.toolbox = Toolbox(tools)
        self.file = source_file(import_path or tools[0])
        self._class = import_object(import_path) if import_path else None
        if import_path:
            if not (
                isinstance(self._class, type)
                and hasattr(self._class, "reset")
                and hasattr(self._class, "step")
            ):
                raise UserError(f"the environment {import_path} is not a class with `reset` and `step`")
            try:
                inspect.signature(self._class).bind(**args)
            except TypeError as error:
                raise UserError(
                    f"the environment {import_path} cannot be made with its args: {error}"
                ) from None

    def make(self, settle: Callable[[Any], Any]) -> Any:
        return (
            self._class(**deepcopy(self.arguments[2]))
            if self._class
            else ToolEnvironment(self.toolbox, settle)
        )


def serve_episode(code: EnvironmentCode, connection: socket.socket) -> None:
    """Answer `reset` and `step` until the driver hangs up or interrupts, and then close."""
    driver, environment = WorkerEnd(connection), CheckedEnvironment(code.make)

    def attempt(method: str, *arguments: Any) -> Report:
        try:
            return "answer", getattr(environment, method)(*arguments)
        except Misuse as error:
            return "misuse", str(error)
        except (Exception, SystemExit, CancelledError) as error:
            return "error", f"raised {describe_with_line(error, code.file)} in {method}"

    with connection, suppress(ConnectionError):
        with suppress(EOFError, ConnectionError, KeyboardInterrupt):
            while True:
                driver.send(attempt(*driver.receive()))
        driver.send(("closed", attempt("close")[1]))


def _fork_episodes(control: socket.socket) -> None:
    driver = WorkerEnd(control)
    sys.path[:], arguments = driver.receive()
    try:
        code = EnvironmentCode(*arguments)
    except UserError as error:
        return driver.send(str(error))
    driver.send(None)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps them
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _become_episode(code, connection)
                finally:
                    os._exit(0)


def _become_episode(code: EnvironmentCode, connection: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    connection.set_inheritable(False)
    driver = WorkerEnd(connection)
    seed = driver.receive()
    random.seed(seed)
    if "numpy.random" in sys.modules:  # or all episodes would inherit one state
        sys.modules["numpy.random"].seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)
    driver.send(os.getpid())
    serve_episode(code, connection)


if __name__ == "__main__":
    _fork_episodes(socket.socket(fileno=int(sys.argv[1])))
