"""Playing against a user's tools or environment, each episode's in a process or thread of its own."""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

import psutil

from skerry.concurrency import finish
from skerry.config.env import EnvConfig
from skerry.config.environments import CustomEnvironmentConfig
from skerry.envs.interface import Answer
from skerry.envs.play import Play, Player, Stage
from skerry.envs.worker import EnvironmentCode, serve_episode
from skerry.episodes import Episode, Message
from skerry.errors import UserError
from skerry.processes import Child
from skerry.rewards.channel import IMPORT_SECONDS, DriverEnd, start_worker

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 2  # for `close` after a hang, before the process is killed


class _Broken(Exception):
    """The environment raised, hung or crashed in this episode."""


class HostedPlayer(Player):
    def __init__(self, config: EnvConfig) -> None:
        super().__init__(config)
        own = config.environment if isinstance(config.environment, CustomEnvironmentConfig) else None
        self._code = EnvironmentCode(config.tools, own.import_path if own else None, own.args if own else {})
        self.tools = self._code.toolbox.schemas
        self.gives_reward = bool(own) or self._code.toolbox.gives_reward
        self._worker: tuple[Child, socket.socket] | None = None

    async def start(self) -> None:
        if self.config.isolate:
            self._worker = _, control = start_worker("skerry.envs.worker")
            try:
                async with asyncio.timeout(IMPORT_SECONDS):
                    problem = await DriverEnd(control).ask((sys.path, self._code.arguments))
            except (TimeoutError, ConnectionError):
                problem = f"importing the environment of env {self.config.name!r} hung or crashed its worker"
            if problem:
                raise UserError(problem)
            control.settimeout(IMPORT_SECONDS)

    async def aclose(self) -> None:
        if self._worker:
            (child, control), self._worker = self._worker, None
            child.stop()
            control.close()

    async def play_one(self, stage: Stage, index: int) -> list[Episode]:
        play, world = Play(stage, index), _World(self.config, self._connect())
        try:
            if self._worker:
                world.pid = await world.ask(stage.settings[index].seed)
            await play.run(world, await world.call("reset", stage.task, stage.seed), self.config.max_turns)
        except _Broken as error:
            play.fail(str(error))
        finally:
            await finish(world.close())
        return play.episodes()

    def _connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        if not self._worker:
            # A daemon, since one that hangs can only be abandoned.
            threading.Thread(target=serve_episode, args=[self._code, theirs], daemon=True).start()
            return ours
        with theirs:
            try:
                socket.send_fds(self._worker[1], [b"."], [theirs.fileno()])
            except OSError:
                ours.close()
                raise UserError(
                    f"the process that runs the episodes of env {self.config.name!r} has died"
                ) from None
        return ours


class _World:
    """The driver's end of one episode's environment."""

    def __init__(self, config: EnvConfig, connection: socket.socket) -> None:
        self.pid: int | None = None
        self._config, self._end = config, DriverEnd(connection)
        self._is_busy = False

    async def step(self, messages: dict[str, Message]) -> Answer:
        return await self.call("step", messages)

    async def call(self, method: str, *arguments: Any) -> Answer:
        kind, value = await self.ask((method, *arguments))
        if kind == "misuse":
            raise UserError(f"the environment of env {self._config.name!r}: {value}")
        if kind != "answer":
            raise _Broken(value or "was interrupted")
        return value

    async def ask(self, message: Any) -> Any:
        seconds, self._is_busy = self._config.timeout_seconds, True
        try:
            async with asyncio.timeout(seconds):
                answer = await self._end.ask(message)
        except TimeoutError:
            raise _Broken(f"did not answer within timeout_seconds = {seconds:g}") from None
        except ConnectionError:
            self.pid = None
            raise _Broken("crashed its process") from None
        self._is_busy = False
        return answer

    async def close(self) -> None:
        """Hanging up has the environment's `close` called. One that is still busy is interrupted first."""
        started = self._descendants() if self._is_busy else []  # now, as they are orphans once it ends
        try:
            if self._is_busy:
                self._signal(signal.SIGTERM)
            self._end.socket.shutdown(socket.SHUT_WR)
            async with asyncio.timeout(_GRACE_SECONDS if self._is_busy else self._config.timeout_seconds):
                while (report := await self._end.receive())[0] != "closed":
                    pass
            self.pid = None
            if report[1]:
                logger.warning("The environment of env %r %s.", self._config.name, report[1])
        except TimeoutError:
            logger.warning("An environment of env %r did not close in time.", self._config.name)
            started += self._descendants()
        except Exception:  # it is gone, or was interrupted in the middle of an answer
            pass
        finally:
            self._signal(signal.SIGKILL)
            self._end.socket.close()
            for process in started:
                with suppress(psutil.Error):
                    process.kill()

    def _descendants(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return list(psutil.Process(self.pid).children(recursive=True)) if self.pid else []
        return []

    def _signal(self, number: int) -> None:
        if self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)
