"""All that one environment needs to turn a draw into a scored group."""

import random
from functools import cached_property

from skerry.algorithms import build_algorithm
from skerry.concurrency import gather
from skerry.config.schema import Config, EnvConfig
from skerry.data.tasks import load_tasks
from skerry.envs.filters import Filter
from skerry.envs.prompts import drop_unfit_prompts
from skerry.envs.renderer import Renderer
from skerry.envs.trial import Trial, try_rewards
from skerry.episodes import Client, Draw, Episode, Group, Request, Sample, Task
from skerry.hashing import derive_seed, digest
from skerry.model.source import ModelSource
from skerry.rewards.keywords import Context
from skerry.rewards.scorer import Scorer
from skerry.user_code import source_hash


class TrainEnv:
    """Constructing one reads and checks its data. `setup()` starts what has to be closed again."""

    def __init__(self, config: EnvConfig, run: Config, model: ModelSource) -> None:
        self.name = config.name
        self.config = config
        self.sampling = run.sampling_for(config)
        self.renderer = Renderer(model.tokenizer, config.renderer_config, config.system_prompt)
        self.algorithm = build_algorithm(config.algorithm)
        self.filters = [Filter(reference) for reference in config.filters]
        self._run = run
        self._stop_ids = model.stop_ids
        self._scorer = Scorer(config.rewards, run.reward_workers)
        self._eval_max_tokens = run.eval.max_tokens or self.sampling.max_tokens
        self._orders: dict[int, list[int]] = {}

        self.splits = {"train": load_tasks(config.data, config, "train")}
        if config.eval_data:
            self.splits["eval"] = load_tasks(config.eval_data, config, "test")
        limits = {"train": self.sampling.max_tokens, "eval": self._eval_max_tokens}
        self.too_long = {
            split: drop_unfit_prompts(tasks, self.renderer, model.context_length, limits[split])
            for split, tasks in self.splits.items()
        }
        self.tasks = self.splits["train"].tasks
        self.eval_tasks = self.splits["eval"].tasks if config.eval_data else []
        self.trials: list[Trial] = []

    def contents(self) -> dict[str, str]:
        """A fingerprint of what each location in this env's config holds."""
        code = [*(reward.function for reward in self.config.rewards), *self.config.filters]
        hashes = {c: f"{c.rpartition(':')[2]} with source {source_hash(c)[:16]}" for c in code if ":" in c}
        sources = [self.config.data, self.config.eval_data]
        return hashes | {
            str(s): tasks.fingerprint() for s, tasks in zip(sources, self.splits.values(), strict=False)
        }

    async def setup(self) -> None:
        try:
            await gather([self._start_rewards(), self.algorithm.setup()])
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        self._scorer.close()
        await self.algorithm.aclose()

    def task_for(self, number: int) -> Task:
        """Each epoch holds every task once, in an order that only the seed and the epoch decide."""
        epoch, index = divmod(number, len(self.tasks))
        if not self.config.shuffle:
            return self.tasks[index]
        if epoch not in self._orders:
            self._orders = {epoch: list(range(len(self.tasks)))}
            random.Random(derive_seed(self._run.seed, self.name, "epoch", epoch)).shuffle(self._orders[epoch])
        return self.tasks[self._orders[epoch][index]]

    async def rollout(self, draw: Draw, client: Client, steps_done: int) -> Group:
        task, sampling = self.task_for(draw.number), self.sampling
        prompt = self.renderer.encode(task.prompt)
        seeds = [derive_seed(self._run.seed, self.name, draw.number, i) for i in range(self._run.group_size)]

        async def episode(seed: int) -> Episode:
            played = await self._play(
                Request(prompt, sampling.max_tokens, sampling.temperature, seed), client
            )
            await self.algorithm.episode_finished(played)
            return played

        group = Group(draw, task, await gather(map(episode, seeds)))
        await self._scorer.score("train", self._context(task, steps_done), group)
        await self.algorithm.group_finished(group)
        return group

    @cached_property
    def eval_basis(self) -> str:
        """Evaluations can be compared only while this stays the same."""
        settings = self._run.eval.model_dump(exclude={"every_steps"})
        return digest("evaluation", [self.splits["eval"].fingerprint(), settings])[:16]

    def eval_request(self, index: int) -> Request:
        prompt = self.renderer.encode(self.eval_tasks[index].prompt)
        seed = derive_seed(self._run.seed, self.name, "eval", index)
        return Request(prompt, self._eval_max_tokens, self._run.eval.temperature, seed)

    async def eval_rollout(self, index: int, client: Client, steps_done: int) -> Group:
        task = self.eval_tasks[index]
        group = Group(Draw(self.name, index), task, [await self._play(self.eval_request(index), client)])
        await self._scorer.score("eval", self._context(task, steps_done), group)
        return group

    async def _play(self, request: Request, client: Client) -> Episode:
        completion = await client.generate(request)
        sample = Sample(request.prompt, completion.ids, completion.logprobs, request.temperature)
        sample.policy_version = completion.policy_version
        spoken = completion.ids if completion.truncated else completion.ids[:-1]
        return Episode([sample], self.renderer.decode(spoken), completion.truncated)

    def _context(self, task: Task, steps_done: int) -> Context:
        return Context(task, self.renderer.render(task.prompt), steps_done, self._run.steps)

    async def _start_rewards(self) -> None:
        await self._scorer.start(self.splits)
        contexts = [self._context(task, 0) for task in self.tasks[:4]]
        self.trials = await try_rewards(
            self._scorer.rewards, contexts, self._made_up_episode, self._run.group_size
        )

    def _made_up_episode(self, text: str) -> Episode:
        ids = [*self.renderer.tokenize(text, add_special_tokens=False), *sorted(self._stop_ids)[:1]]
        return Episode([Sample((), ids, [], 1.0)], text, truncated=False)
