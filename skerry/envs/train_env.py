"""All that one environment needs to turn a draw into a scored group."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Any

from skerry.algorithms import build_algorithm
from skerry.concurrency import gather
from skerry.config.inference import FrozenConfig
from skerry.config.schema import Config, EnvConfig
from skerry.data.columns import column_key
from skerry.data.tasks import load_tasks
from skerry.envs.file_completions import take_completions
from skerry.envs.filters import Filter
from skerry.envs.prompts import drop_unfit_prompts
from skerry.envs.trial import Trial, try_rewards
from skerry.episodes import Client, Completion, Draw, Episode, Group, Request, Sample, ScoringClient, Task
from skerry.errors import UserError
from skerry.hashing import derive_seed, digest
from skerry.inference.frozen import FrozenClient, Role, connect_frozen_client
from skerry.inference.frozen_host import FrozenHost
from skerry.model.renderer import Renderer
from skerry.model.source import ModelSource
from skerry.rewards.keywords import Context
from skerry.rewards.scorer import Scorer
from skerry.user_code import blaming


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
        self._scorer = Scorer(config.rewards, run.reward_workers)
        self._eval_max_tokens = run.eval.max_tokens or self.sampling.max_tokens
        self._clients: list[FrozenClient] = []
        self._source: FrozenClient | None = None
        self._completion_key: str | None = None

        train = load_tasks(config.data, config, "train")
        if config.algorithm.type == "sft" and not self.sampling.source:
            take_completions(train, config.algorithm.completion_column)
            self._completion_key = column_key(config.algorithm.completion_column)
        with self._blaming_algorithm():
            self.algorithm.prepare(train)
            reserved = 1 if self._completion_key else self.sampling.max_tokens
            fits = [
                drop_unfit_prompts(train, self.renderer, model.context_length, reserved, self._extra_text)
            ]
        self.splits = {"train": train}
        if config.eval_data:
            self.splits["eval"] = held_out = load_tasks(config.eval_data, config, "test")
            fits.append(
                drop_unfit_prompts(held_out, self.renderer, model.context_length, self._eval_max_tokens)
            )
        self.too_long = {split: fit.skipped for split, fit in zip(self.splits, fits, strict=True)}
        self.longest_sequence = max(fit.longest for fit in fits)
        self.tasks = train.tasks
        self.eval_tasks = self.splits["eval"].tasks if config.eval_data else []

    async def setup(self, host: FrozenHost, for_training: bool = True) -> None:
        self._host = host
        training = [self._connect_source(), self._set_up_algorithm()] if for_training else []
        try:
            await gather([self._start_rewards(), *training])
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        self._scorer.close()
        while self._clients:
            await self._clients.pop().aclose()
        with self._blaming_algorithm():
            await self.algorithm.aclose()

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold of this env, as JSON values. Called once a step has trained."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Called before `setup`, with what `state` returned."""

    async def connect_teacher(self, config: FrozenConfig) -> ScoringClient:
        return await self._connect("teacher", config)

    def encode(self, task: Task, preface: str | None = None) -> tuple[int, ...]:
        return self.renderer.encode(task.prompt, preface)

    async def rollout(self, draw: Draw, policy: ScoringClient, steps_done: int) -> Group:
        task, sampling, loss = self.tasks[draw.task], self.sampling, self._run.loss
        first = Request(
            self.encode(task), sampling.max_tokens, sampling.temperature, 0, sampling.top_k, sampling.top_p
        )

        async def play(index: int) -> Episode:
            request = replace(first, seed=derive_seed(self._run.seed, self.name, draw.number, index))
            episode = self._episode(request, await self._complete(task, request, policy))
            for sample in episode.samples:
                # At age 0 the pull towards the sampler is nothing but rounding noise.
                pulls = loss.kl_beta or (loss.kl_tau and self._run.max_policy_age)
                sample.regularised = bool(pulls) or loss.type == "custom"
            with self._blaming_algorithm():
                await self.algorithm.episode_finished(task, episode, policy)
            return episode

        size = 1 if self._completion_key else self._run.group_size
        group = Group(draw, task, await gather(map(play, range(size))))
        await self._scorer.score("train", self._context(task, steps_done), group)
        for episode in group.episodes:
            for sample in episode.samples if self.config.rewards and episode.reward is None else ():
                sample.weights.clear()
        with self._blaming_algorithm():
            await self.algorithm.group_finished(group)
        return group

    def finish_batch(self, groups: Sequence[Group]) -> None:
        with self._blaming_algorithm():
            self.algorithm.batch_finished(groups)
        if not self.uses_live_policy and any(set(s.weights) - {"ce"} for g in groups for s in g.samples):
            raise UserError(f"env {self.name!r} samples from a frozen source, so it can train only `ce`")

    @cached_property
    def eval_basis(self) -> str:
        """Evaluations can be compared only while this stays the same."""
        settings = self._run.eval.model_dump(exclude={"every_steps"})
        return digest("evaluation", [self.splits["eval"].fingerprint(), settings])[:16]

    def eval_requests(self, index: int) -> list[Request]:
        prompt, settings = self.encode(self.eval_tasks[index]), self._run.eval
        seeds = [derive_seed(self._run.seed, self.name, "eval", index, n) for n in range(settings.samples)]
        return [
            Request(
                prompt,
                self._eval_max_tokens,
                settings.temperature,
                seed,
                settings.top_k,
                settings.top_p,
                False,
            )
            for seed in seeds
        ]

    async def eval_rollout(self, index: int, policy: Client, steps_done: int) -> Group:
        task, requests = self.eval_tasks[index], self.eval_requests(index)
        episodes = list(map(self._episode, requests, await gather(map(policy.generate, requests))))
        group = Group(Draw(self.name, index, index), task, episodes)
        await self._scorer.score("eval", self._context(task, steps_done), group)
        return group

    async def _complete(self, task: Task, request: Request, policy: Client) -> Completion:
        if self._completion_key:
            text = str(task.columns[self._completion_key])
            return Completion(self.renderer.encode_reply(text, closed=True), [], truncated=False)
        if self._source is None or self._source.shares_tokens:
            return await (self._source or policy).generate(request)
        said = await self._source.chat(self.renderer.messages(task.prompt), request)
        ids = self.renderer.encode_reply(said.text, closed=not said.truncated)
        room = (self._model.context_length or 2**62) - len(request.prompt)
        return Completion(ids[:room], [], said.truncated or len(ids) > room)

    def _episode(self, request: Request, completion: Completion) -> Episode:
        """Text that the policy did not sample is learnt at temperature 1."""
        temperature = request.temperature if completion.logprobs else 1.0
        sample = Sample(request.prompt, completion.ids, completion.logprobs, temperature)
        sample.policy_version, sample.kept = completion.policy_version, completion.kept
        return Episode(
            [sample] if completion.ids else [], self.renderer.decode(completion), completion.truncated
        )

    def _extra_text(self, task: Task) -> str:
        return (
            str(task.columns[self._completion_key])
            if self._completion_key
            else self.algorithm.extra_text(task)
        )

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

    async def _set_up_algorithm(self) -> None:
        with self._blaming_algorithm():
            await self.algorithm.setup(self)

    async def _start_rewards(self) -> None:
        await self._scorer.start(self.splits, lambda config: self._connect("judge", config))
        contexts = [self._context(task, 0) for task in self.tasks[:4]]
        self.trials = await try_rewards(self._scorer.rewards, contexts, self.renderer, self._run.group_size)
