"""A config with its model, data and code found and checked, before any weights load."""

from functools import cached_property

import torch

from skerry.algorithms.objective import Objective
from skerry.concurrency import gather
from skerry.config.canonical import ResolvedConfig
from skerry.config.inference import FrozenConfig, LocalInferenceConfig, VllmConfig
from skerry.config.references import code_references, sections
from skerry.config.schema import Config
from skerry.envs.train_env import TrainEnv
from skerry.errors import UserError
from skerry.inference.frozen_host import FrozenHost
from skerry.inference.vllm_process import find_executable
from skerry.model.lora import add_lora
from skerry.model.policy import choose_device
from skerry.model.source import ModelSource, find_model
from skerry.user_code import source_hash


class Plan:
    def __init__(self, config: Config, commit: str | None = None) -> None:
        self.config = config
        self.device, self.dtype = choose_device(config.trainer)
        self.inference = config.inference or self._default_inference()
        self.model = find_model(config.model, commit or config.revision)
        self.envs = {env.name: TrainEnv(env, config, self.model) for env in config.envs}
        self.longest_sequence = max(env.longest_sequence for env in self.envs.values())
        self.objective = Objective(config.loss)
        self.objective.try_out()
        self.lora_layers: tuple[str, ...] = ()
        if config.lora:
            if self.model.adapter:
                raise UserError(f"{config.model} is itself an adapter; merge it first with `skerry export`")
            adapted = add_lora(self.model.empty_module(), config.lora, 0).targeted_module_names
            self.lora_layers = tuple(sorted({name.rpartition(".")[2] for name in adapted}))

    @cached_property
    def local_frozen(self) -> list[tuple[str, ModelSource]]:
        frozen = [s for s in sections(self.config) if isinstance(s, FrozenConfig) and not s.base_url]
        return [(s.model, find_model(s.model, s.revision)) for s in frozen]

    def require_backend(self) -> None:
        if isinstance(self.inference, VllmConfig) and (problem := self._vllm_problem(self.inference)):
            raise UserError(problem)

    def _vllm_problem(self, settings: VllmConfig) -> str | None:
        if settings.urls:
            return None
        if not find_executable(settings.executable):
            return (
                f"inference.executable {settings.executable!r} was not found; install the `vllm` extra, "
                "or name the `vllm` of another environment"
            )
        if self.config.lora and self.device.type == "cuda" and self.dtype == torch.float32:
            return "on a GPU, vLLM runs LoRA only in bfloat16; use that or the local engine"
        return None

    def resolve(self) -> ResolvedConfig:
        contents = {self.config.model: self.model.identity()}
        for env in self.envs.values():
            sources = {"train": env.config.data, "eval": env.config.eval_data}
            contents |= {str(sources[split]): tasks.fingerprint() for split, tasks in env.splits.items()}
        for code in code_references(self.config):
            contents[code] = f"{code.rpartition(':')[2]} with source {source_hash(code)[:16]}"
        contents |= {name: source.identity() for name, source in self.local_frozen}
        dtype = str(self.dtype).removeprefix("torch.")
        return ResolvedConfig(config=self.config, contents=contents, commit=self.model.commit, dtype=dtype)

    async def setup(self, host: FrozenHost, for_training: bool = True) -> None:
        await gather(env.setup(host, for_training) for env in self.envs.values())

    async def aclose(self) -> None:
        await gather(env.aclose() for env in self.envs.values())

    def _default_inference(self) -> LocalInferenceConfig | VllmConfig:
        suits = self.device.type == "cuda" and not any(map(self.config.needs_top_p_alone, self.config.envs))
        return VllmConfig() if suits and not self._vllm_problem(VllmConfig()) else LocalInferenceConfig()
