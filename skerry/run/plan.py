"""A config with its model and data found and checked, before any weights load."""

from skerry.concurrency import gather
from skerry.config.canonical import ResolvedConfig
from skerry.config.schema import Config
from skerry.envs.train_env import TrainEnv
from skerry.model.policy import choose_device
from skerry.model.source import find_model


class Plan:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.device, self.dtype = choose_device(config.trainer)
        self.model = find_model(config.model, config.revision)
        self.envs = {env.name: TrainEnv(env, config, self.model) for env in config.envs}

    def resolve(self) -> ResolvedConfig:
        contents = {self.config.model: self.model.identity()}
        for env in self.envs.values():
            contents |= env.contents()
        return ResolvedConfig(config=self.config, contents=contents)

    async def setup(self) -> None:
        await gather(env.setup() for env in self.envs.values())

    async def aclose(self) -> None:
        await gather(env.aclose() for env in self.envs.values())
