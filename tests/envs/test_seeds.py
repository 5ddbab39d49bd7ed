from contextlib import closing
from pathlib import Path

from skerry.config.inference import LocalInferenceConfig
from skerry.config.load import load_config
from skerry.config.members import member_config
from skerry.episodes import Draw
from skerry.inference.frozen_host import LocalFrozenHost
from skerry.inference.local import LocalEngine
from skerry.model.policy import load_policy
from skerry.run.plan import Plan
from skerry.run.runtime import Runtime


class Replicas:
    """Takes turns, so each replica is asked for the same prompt, equally often and in the same order."""

    def __init__(self, engines):
        self.engines = engines

    async def generate(self, request):
        self.engines.reverse()
        return await self.engines[0].generate(request)


def test_samples_of_one_prompt_differ_across_members_steps_replicas_and_islands(project):
    Path("train.jsonl").write_text('{"prompt": "Say it"}')
    settings = {"islands.members": ["east", "west"], "reward_workers": 0, "sampling.max_tokens": 12}
    config = load_config("config.toml", settings)

    async def sample(island, compute):
        plan = Plan(member_config(config, island))
        (env,) = plan.envs.values()
        policies = [load_policy(plan.model, config.trainer) for _ in range(2)]
        replicas = Replicas([LocalEngine(policy, LocalInferenceConfig(), compute) for policy in policies])
        await env.setup(LocalFrozenHost(config.trainer, compute))
        groups = [await env.rollout(Draw(env.name, step, 0), replicas, step) for step in range(3)]
        await env.aclose()
        return [one for group in groups for one in group.samples]

    with closing(Runtime()) as runtime:
        samples = [one for name in ("east", "west") for one in runtime.wait(sample(name, runtime.compute))]
    assert len({one.prompt for one in samples}) == 1
    assert len({tuple(one.completion) for one in samples}) == len(samples) == 2 * 3 * 4
