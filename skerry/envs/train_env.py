"""All that one environment needs to turn a draw into a scored group."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any

from skerry.algorithms import build_algorithm
from skerry.concurrency import gather
from skerry.config.environments import SecRLEnvConfig, VerifiersConfig
from skerry.config.inference import FrozenConfig
from skerry.config.schema import Config, EnvConfig
from skerry.data.tasks import load_tasks
from skerry.envs.file_completions import FileCompletions
from skerry.envs.filters import Filter
from skerry.envs.hosted import HostedPlayer
from skerry.envs.play import Player, Stage
from skerry.envs.prompts import drop_unfit_prompts
from skerry.envs.secrlenv.player import SecRLEnvPlayer
from skerry.envs.trace import sample_of, turn_request
from skerry.envs.trial import Trial, try_rewards
from skerry.envs.verifiers.player import VerifiersPlayer
from skerry.episodes import Client, Completion, Draw, Episode, Group, Request, ScoringClient, Task
from skerry.errors import UserError
from skerry.hashing import derive_seed, digest
from skerry.inference.frozen import FrozenClient, Role, connect_frozen_client
from skerry.inference.frozen_host import FrozenHost
from skerry.model.renderer import Renderer
from skerry.model.source import ModelSource
from skerry.rewards.keywords import Context
from skerry.rewards.scorer import Scorer
from skerry.user_code import blaming

_ROOM_TO_READ = 4096  # by default, for an episode's prompt and replies


class TrainEnv:
    """Constructing one reads and checks its data. `setup()` opens what `aclose()` closes.

    The policy's client is shared between envs, so it is lent to each rollout and never kept or closed.
    """

    def __init__(self, config: EnvConfig, run: Config, model: ModelSource) -> None:
        self.name = config.name
        self.config = config
        self.sampling = run.sampling_for(config)
        self.uses_live_policy = run.uses_live_policy(config)
        self.renderer = Renderer(model, config.renderer_config, config.system_prompt)
        self.algorithm = build_algorithm(config.algorithm)
        self.filters = [Filter(settings) for settings in config.filters]
        self.trials: list[Trial] = []
        self._run, self._model = run, model
        self._scorer = Scorer(config.rewards, run.reward_workers, config.on_error)
        self._eval_max_tokens = run.eval.max_tokens or self.sampling.max_tokens
        self._clients: list[FrozenClient] = []
        self._source: FrozenClient | None = None
        self._from_file: FileCompletions | None = None
        self._player = _player_for(config)
        self.secrlenv = self._player if isinstance(self._player, SecRLEnvPlayer) else None
        self._context_length = model.context_length
        if self._player:
            self.renderer = self.renderer.for_turns(self._player.tools)
            wanted = config.max_episode_tokens or _ROOM_TO_READ + config.max_turns * self.sampling.max_tokens
            self._context_length = self._episode_tokens = min(wanted, model.context_length or wanted)
            if config.reward_user and not (config.rewards or self._player.gives_reward):
                raise UserError(f"env {self.name!r}: {config.reward_user} needs `rewards`")
        self._load_tasks()

    def _load_tasks(self) -> None:
        config, context = self.config, self._context_length
        train = load_tasks(config.data, config, "train")
        if config.algorithm.type == "sft" and not self.sampling.source:
            column = config.algorithm.completion_column
            self._from_file = FileCompletions(column, self.renderer, bool(config.tools))
            self._from_file.take(train)
        with self._blaming_algorithm():
            self.algorithm.prepare(train)
            reserved = 1 if self._from_file else self.sampling.max_tokens
            extra_text = self._from_file.text if self._from_file else self.algorithm.extra_text
            fits = [drop_unfit_prompts(train, self.renderer, context, reserved, extra_text)]
        self.splits = {"train": train}
        if config.eval_data:
            self.splits["eval"] = held_out = load_tasks(config.eval_data, config, "test")
            fits.append(drop_unfit_prompts(held_out, self.renderer, context, self._eval_max_tokens))
        if isinstance(config.environment, SecRLEnvConfig):
            for tasks in self.splits.values():
                tasks.require_values(config.environment.task_column, "secrlenv's task_column")
        self.too_long = {split: fit.skipped for split, fit in zip(self.splits, fits, strict=True)}
        self.longest_sequence = self._episode_tokens if self._player else max(fit.longest for fit in fits)
        self.tasks = train.tasks
        self.eval_tasks = self.splits["eval"].tasks if config.eval_data else []

    async def setup(self, host: FrozenHost, for_training: bool = True) -> None:
        self._host = host
        training = [self._connect_source(), self._set_up_algorithm()] if for_training else []
        try:
            await gather(
                [self._start_rewards(), *([self._player.start()] if self._player else []), *training]
            )
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        self._scorer.close()
        if self._player:
            await self._player.aclose()
        while self._clients:
            await self._clients.pop().aclose()
        with self._blaming_algorithm():
            await self.algorithm.aclose()

    def identify(self, run: str, attempt: int) -> None:
        """Say which start of which run the episodes belong to. Signed outcomes are bound to it."""
        if self.secrlenv:
            self.secrlenv.run = {"run": run, "attempt": attempt}

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold of this env, as JSON values. Called once a step's batch is final."""
        with self._blaming_algorithm():
            state = json.loads(json.dumps(self.algorithm.checkpoint_state(), allow_nan=False))
        return {"algorithm": state, "of": self._algorithm_name} if state else {}

    def restore(self, state: dict[str, Any]) -> None:
        """Called before `setup`, with what `state` returned. A fork may have another algorithm."""
        if state.get("of") == self._algorithm_name:
            with self._blaming_algorithm():
                self.algorithm.restore_state(deepcopy(state["algorithm"]))

    async def connect_teacher(self, config: FrozenConfig) -> ScoringClient:
        return await self._connect("teacher", config)

    def encode(self, task: Task, preface: str | None = None) -> tuple[int, ...]:
        return self.renderer.encode(task.prompt, preface)

    async def rollout(self, draw: Draw, policy: ScoringClient, steps_done: int) -> Group:
        task, sampling, loss = self.tasks[draw.task], self.sampling, self._run.loss
        seeds = self._run.seed, self.name, draw.number
        first = Request(
            () if self._player else self.encode(task),
            *(sampling.max_tokens, sampling.temperature, 0, sampling.top_k, sampling.top_p),
        )
        size = 1 if self._from_file else self._run.group_size
        requests = [replace(first, seed=derive_seed(*seeds, index)) for index in range(size)]

        async def finished(episode: Episode) -> Episode:
            for sample in episode.samples:
                # At age 0 the pull towards the sampler is nothing but rounding noise.
                pulls = loss.kl_beta or (loss.kl_tau and self._run.max_policy_age)
                sample.regularised = bool(pulls) or loss.type == "custom"
            with self._blaming_algorithm():
                await self.algorithm.episode_finished(task, episode, policy)
            return episode

        async def one_turn(index: int) -> Episode:
            completion = await self._complete(task, requests[index], policy)
            return await finished(self._episode(index, requests[index], completion))

        if not self._player:
            group = Group(draw, task, await gather(map(one_turn, range(size))))
        elif self._from_file:
            group = Group(draw, task, [await finished(self._from_file.recited(task))])
        else:
            seed, client = derive_seed(*seeds, "group"), self._source or policy
            stage = Stage(draw, task, "train", steps_done + 1, seed, requests, client, *self._framing)
            group = await self._player.play(stage)
            await gather(map(finished, group.episodes))
        await self._scorer.score("train", self._context(task, steps_done), group)
        for episode in group.episodes:
            is_left_out = episode.reward is None and (self.config.rewards or episode.ending == "failed")
            for sample in episode.samples if is_left_out else ():
                sample.weights.clear()
        with self._blaming_algorithm():
            await self.algorithm.group_finished(group)
        return group

    def finish_batch(self, groups: Sequence[Group]) -> None:
        with self._blaming_algorithm():
            self.algorithm.batch_finished(groups)
        samples = [sample for group in groups for sample in group.samples]
        if not self.uses_live_policy and any(set(sample.weights) - {"ce"} for sample in samples):
            raise UserError(f"env {self.name!r} samples from a frozen source, so it can train only `ce`")
        # An algorithm that was written for single turns may weigh every token, but a reply has no ratio.
        for sample in samples if self._player else ():
            for component in sample.weights.keys() - {"ce"}:
                pairs = zip(sample.weights[component], sample.sampled, strict=True)
                sample.weights[component] = [weight if is_own else 0.0 for weight, is_own in pairs]

    def use_values(self, groups: Sequence[Group]) -> None:
        with self._blaming_algorithm():
            self.algorithm.values_estimated(groups)

    @cached_property
    def eval_basis(self) -> str:
        """Evaluations can be compared only while this stays the same."""
        settings = self._run.eval.model_dump(exclude={"every_steps"})
        return digest("evaluation", [self.splits["eval"].fingerprint(), settings])[:16]

    def eval_requests(self, index: int) -> list[Request]:
        """The first requests of a task's episodes, where they can be known without playing."""
        if self.config.environment:
            return []
        prompt, settings = self.encode(self.eval_tasks[index]), self._eval_settings(index)
        if self._player:
            return [turn_request(request, prompt, self._episode_tokens) for request in settings]
        return [replace(request, prompt=prompt) for request in settings]

    async def eval_rollout(self, index: int, policy: Client, steps_done: int) -> Group:
        task, draw = self.eval_tasks[index], Draw(self.name, index, index)
        if self._player:
            seed, requests = derive_seed(self._run.seed, self.name, "eval", index), self._eval_settings(index)
            stage = Stage(draw, task, "eval", steps_done, seed, requests, policy, *self._framing)
            group = await self._player.play(stage)
        else:
            requests = self.eval_requests(index)
            completions = await gather(map(policy.generate, requests))
            group = Group(draw, task, list(map(self._episode, range(len(requests)), requests, completions)))
        await self._scorer.score("eval", self._context(task, steps_done), group)
        if self.secrlenv:  # for what it raises; a FAILED sample has no score, which counts as the worst
            self.filters[0](group)
        return group

    def _eval_settings(self, index: int) -> list[Request]:
        settings = self._run.eval
        first = Request(
            (), self._eval_max_tokens, settings.temperature, 0, settings.top_k, settings.top_p, False
        )
        seeds = [derive_seed(self._run.seed, self.name, "eval", index, n) for n in range(settings.samples)]
        return [replace(first, seed=seed) for seed in seeds]

    async def _complete(self, task: Task, request: Request, policy: Client) -> Completion:
        if self._from_file:
            return self._from_file.completion(task)
        if self._source is None or self._source.shares_tokens:
            return await (self._source or policy).generate(request)
        said = await self._source.chat(self.renderer.messages(task.prompt), request)
        ids = self.renderer.encode_reply(said.text, closed=not said.truncated)
        room = (self._model.context_length or 2**62) - len(request.prompt)
        return Completion(ids[:room], [], said.truncated or len(ids) > room)

    def _episode(self, index: int, request: Request, completion: Completion) -> Episode:
        samples = [sample_of(request.prompt, completion, request.temperature)] if completion.ids else []
        return Episode(samples, self.renderer.decode(completion), completion.truncated, index=index)

    @property
    def _framing(self) -> tuple[Renderer, int]:
        return self.renderer, self._episode_tokens

    @property
    def _algorithm_name(self) -> str:
        return type(self.algorithm).__name__

    def _context(self, task: Task, steps_done: int) -> Context:
        return Context(task, self.renderer.render(task.prompt), steps_done, self._run.steps)

    def _blaming_algorithm(self) -> AbstractContextManager[None]:
        return blaming("algorithm", getattr(self.config.algorithm, "import_path", ""))

    async def _connect(self, role: Role, config: FrozenConfig) -> FrozenClient:
        client = await connect_frozen_client(role, config, self._model, self._host)
        self._clients.append(client)
        return client

    async def _connect_source(self) -> None:
        if self.sampling.source:
            self._source = await self._connect("source", self.sampling.source)
            if self._player and not self._source.shares_tokens:
                raise UserError(
                    f"env {self.name!r} has several turns, so its source needs the policy's tokenizer"
                )

    async def _set_up_algorithm(self) -> None:
        with self._blaming_algorithm():
            await self.algorithm.setup(self)

    async def _start_rewards(self) -> None:
        await self._scorer.start(self.splits, lambda config: self._connect("judge", config))
        contexts = [self._context(task, 0) for task in self.tasks[:4]]
        self.trials = await try_rewards(
            self._scorer.rewards, contexts, self.renderer, self._run.group_size, bool(self._player)
        )


def _player_for(config: EnvConfig) -> Player | None:
    if isinstance(config.environment, SecRLEnvConfig):
        return SecRLEnvPlayer(config, config.environment)
    if isinstance(config.environment, VerifiersConfig):
        return VerifiersPlayer(config, config.environment)
    return HostedPlayer(config) if config.is_multi_turn else None
