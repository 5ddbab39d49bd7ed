"""A config with its model, data and code found and checked, before any weights load."""

from skerry.concurrency import gather
from skerry.config.canonical import ResolvedConfig
from skerry.config.references import code_references
from skerry.config.schema import Config
from skerry.envs.train_env import TrainEnv
from skerry.hosts.blueprint import Blueprint
from skerry.inference.frozen_host import FrozenHost
from skerry.model.source import find_model
from skerry.run.placing import require_placeable
from skerry.user_code import source_hash


class Plan(Blueprint):
    def __init__(self, config: Config, commit: str | None = None) -> None:
        require_placeable(config)
        model = find_model(config.model, commit or config.revision)
        self.envs = {env.name: TrainEnv(env, config, model) for env in config.envs}
        super().__init__(config, model, max((env.longest_sequence for env in self.envs.values()), default=1))
        self.objective.try_out()
        _ = self.lora_layers  # which refuses what the model lacks

    def resolve(self, dtype: str | None = None) -> ResolvedConfig:
        """By default with the dtype that this machine would compute in."""
        dtype = dtype or self.dtype_name
        contents = {self.config.model: self.model.identity}
        for env in self.envs.values():
            sources = {"train": env.config.data, "eval": env.config.eval_data}
            contents |= {str(sources[split]): tasks.fingerprint() for split, tasks in env.splits.items()}
        for code in code_references(self.config):
            contents[code] = f"{code.rpartition(':')[2]} with source {source_hash(code)[:16]}"
        contents |= {settings.model: source.identity for settings, source in self.hosted_frozen}
        return ResolvedConfig(config=self.config, contents=contents, commit=self.model.commit, dtype=dtype)

    async def setup(self, host: FrozenHost, for_training: bool = True) -> None:
        await gather(env.setup(host, for_training) for env in self.envs.values())

    async def aclose(self) -> None:
        await gather(env.aclose() for env in self.envs.values())
