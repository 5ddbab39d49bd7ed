"""Letting verifiers run its own episodes on its subprocess runtime, and recording the policy's turns."""

import asyncio
import math
import os
import shutil
import sysconfig
from collections import Counter
from contextlib import AsyncExitStack, suppress
from typing import Any

from skerry.config.env import EnvConfig
from skerry.config.environments import VerifiersConfig
from skerry.config.sources import TasksetData
from skerry.data.generated import import_extra, taskset_table
from skerry.envs.interface import storable
from skerry.envs.play import Player, Stage
from skerry.envs.trace import Trace
from skerry.envs.verifiers.chat import ChatServer, ChatSession
from skerry.episodes import ENVIRONMENT, Ending, Episode, Message
from skerry.errors import UserError, describe
from skerry.user_code import source_file

_START_SECONDS = 600  # before an episode's first turn, verifiers may have to install its harness


class VerifiersPlayer(Player):
    usual_concurrency = 32  # each episode is a Python process or more

    def __init__(self, config: EnvConfig, settings: VerifiersConfig) -> None:
        super().__init__(config)
        self._vf = import_extra("verifiers.v1", "verifiers")
        sources = {"train": config.data, "eval": config.eval_data}
        self._envs = {
            split: self._load(source, settings)
            for split, source in sources.items()
            if isinstance(source, TasksetData)
        }
        self._server, self._opened = ChatServer(), AsyncExitStack()

    async def start(self) -> None:
        # Without uv on the path, verifiers would install it, if need be by piping a download to a shell.
        if not shutil.which("uv"):
            _add_to_variable("PATH", sysconfig.get_path("scripts"))
        if not shutil.which("uv"):
            raise UserError("verifiers runs its harnesses with uv; install skerry's `verifiers` extra")
        self._opened.push_async_callback(self._server.aclose)
        # Under its default variable, verifiers would look for the key of its cloud.
        client = self._vf.EvalClientConfig(
            base_url=await self._server.start(), api_key_var="NO_KEY_FOR_SKERRY"
        )
        self._model = self._vf.ModelContext("policy", client)
        try:
            for env in self._envs.values():
                await self._opened.enter_async_context(env.serving())
        except Exception as error:
            raise UserError(f"verifiers cannot start env {self.config.name!r} ({describe(error)})") from error

    async def aclose(self) -> None:
        await self._opened.aclose()

    async def play_one(self, stage: Stage, index: int) -> list[Episode]:
        env = self._envs[stage.split]
        (slot,) = env.slots(stage.task.columns["task"].task)
        recorder = _Recorder(stage, index, self._server, self.config.timeout_seconds)
        traces, problem = [], None
        try:
            async with recorder.limit:
                played = await env.run_slot(slot, self._model, on_trace=recorder.watch)
            traces = played.traces
            if not env.complete(played):
                errors = [error for holder in [played, *traces] for error in holder.errors]
                said = (
                    " ".join(f"{errors[-1].type}: {errors[-1].message}".split())[-500:]
                    if errors
                    else "an error"
                )
                problem = f"ended with {storable(said)}"
        except TimeoutError:
            problem = f"did not answer within timeout_seconds = {self.config.timeout_seconds:g}"
        finally:
            recorder.stop()
        if recorder.error:
            raise recorder.error
        return recorder.episodes(traces, problem)

    def _load(self, source: TasksetData, settings: VerifiersConfig) -> Any:
        from verifiers.v1.configs.agent import agent_config_fields
        from verifiers.v1.utils import loaders

        table = taskset_table(source)
        if file := source_file(source.taskset):  # its tool servers are started with `python -m`
            _add_to_variable("PYTHONPATH", str(file.parents[file.stem == "__init__"]))
        try:
            config = loaders.resolve_env_config(settings.args | {"taskset": table})
            for name, agent in agent_config_fields(config).items():
                harness = agent.harness or self._vf.default_agent_harness(table["id"])
                if agent.harness is None and harness.id == "bash":
                    harness = loaders.harness_config_type("null")(id="null")
                if loaders.harness_class(harness.id).EXECUTES_CODE and not settings.allow_host_commands:
                    raise ValueError(
                        f"its harness {harness.id!r} would run the model's commands on this machine; "
                        "if this is a sandbox, set environment.allow_host_commands = true"
                    )
                limit = min(agent.max_turns or self.config.max_turns, self.config.max_turns)
                local = {"runtime": self._vf.SubprocessConfig(), "harness": harness, "max_turns": limit}
                config = config.model_copy(update={name: agent.model_copy(update=local)})
            env = loaders.load_environment(config)
            task_type = env.taskset.task_type()
            servers = [
                *task_type.toolsets(env.taskset.config.task),
                *env.taskset.toolsets(env.taskset.config),
            ]
            if task_type.NEEDS_CONTAINER or any(
                server.config.runtime.type != "subprocess" for server in servers
            ):
                raise ValueError("it needs a container or a cloud, and only the subprocess runtime is used")
        except Exception as error:
            raise UserError(f"the taskset {source.taskset} cannot be played ({describe(error)})") from error
        return env


class _Recorder:
    """One episode's agents. Its time limit runs only while none of them is waiting for the policy."""

    def __init__(self, stage: Stage, index: int, server: ChatServer, seconds: float) -> None:
        self.limit = asyncio.timeout(max(_START_SECONDS, seconds))
        self.error: Exception | None = None  # skerry's own, which verifiers would take for the episode's
        self._stage, self._index, self._server, self._seconds = stage, index, server, seconds
        self._sessions: dict[str, ChatSession] = {}
        self._seats: Counter[str] = Counter()
        self._waiting = 0

    def watch(self, trace: Any) -> None:
        name = trace.agent.name
        self._sessions[trace.id] = session = ChatSession(
            self._stage, self._index, f"{name}/{self._seats[name]}"
        )
        self._seats[name] += 1

        async def answer(body: dict[str, Any]) -> Message | None:
            self._count_waiting(1)
            try:
                return await session.answer(body)
            except Exception as error:
                self.error = self.error or error
                return None
            finally:
                self._count_waiting(-1)

        self._server.answerers[trace.id] = answer

    def stop(self) -> None:
        for name in self._sessions:
            del self._server.answerers[name]

    def episodes(self, traces: list[Any], problem: str | None) -> list[Episode]:
        """Without agents that verifiers marks as not trainable, such as judges."""
        episodes = []
        for trace in traces:
            session = self._sessions[trace.id]
            if trace.agent.trainable and (episode := session.trace.episode).turns:
                episode.ending = _ending(trace, session)
                if not trace.ok:
                    episode.ending, episode.errors[ENVIRONMENT] = "failed", "failed for one of its agents"
                elif scores := {name: reward.score for name, reward in trace.rewards.items() if reward}:
                    figures = {ENVIRONMENT: trace.reward} | {
                        f"{ENVIRONMENT}/{k}": v for k, v in scores.items()
                    }
                    episode.scores |= {k: v if math.isfinite(v) else None for k, v in figures.items()}
                episodes.append(episode)
        if not episodes:
            problem = problem or "gave the policy no turn that fits its context"
            begun = [session.trace for session in self._sessions.values()]
            episodes = [(begun[-1] if begun else Trace(self._stage.renderer, self._index)).episode]
        for episode in episodes:
            episode.agent = episode.agent if len(self._seats) > 1 or len(episodes) > 1 else ""
            if problem:
                episode.ending, episode.scores, episode.errors = "failed", {}, {ENVIRONMENT: problem}
        return episodes

    def _count_waiting(self, change: int) -> None:
        self._waiting += change
        with suppress(RuntimeError):  # the episode is over already
            self.limit.reschedule(
                None if self._waiting else asyncio.get_running_loop().time() + self._seconds
            )


def _ending(trace: Any, session: ChatSession) -> Ending:
    if session.is_full:
        return "max_tokens"
    return (
        "max_turns" if trace.stop_condition == "max_turns" else "timeout" if trace.is_timeout else "completed"
    )


def _add_to_variable(name: str, folder: str) -> None:
    if folder not in (folders := list(filter(None, os.environ.get(name, "").split(os.pathsep)))):
        os.environ[name] = os.pathsep.join([*folders, folder])
