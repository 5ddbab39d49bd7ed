"""What a config asks of the machines that hold weights. It needs no data, so a service can make its own."""

from functools import cached_property
from typing import NamedTuple

import torch

from skerry.algorithms.objective import Objective
from skerry.config.inference import FrozenConfig, LocalInferenceConfig, VllmConfig
from skerry.config.references import sections
from skerry.config.schema import Config
from skerry.errors import UserError
from skerry.inference.vllm_process import find_executable
from skerry.inference.wire import temperature_problem
from skerry.model.critic import make_critic
from skerry.model.lora import add_lora
from skerry.model.policy import choose_device
from skerry.model.source import ModelSource, find_model


class ParameterCounts(NamedTuple):
    model: int
    held: int  # by the trainer, with adapters, a critic and a copy of the starting model
    trained: int
    frozen: int  # of the hosted teachers, sources and judges


class Blueprint:
    """Its parts are worked out on first use, as a driver may lack the GPU that the config names."""

    def __init__(self, config: Config, model: ModelSource, longest_sequence: int) -> None:
        self.config, self.model, self.longest_sequence = config, model, longest_sequence

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self.config.trainer)[0]

    @cached_property
    def dtype(self) -> torch.dtype:
        return choose_device(self.config.trainer)[1]

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def devices(self) -> int:
        """The trainer's, on each node."""
        placement = self.config.placement
        return self.config.trainer.devices or (placement.type == "pools" and placement.trainer.gpus) or 1

    @cached_property
    def inference(self) -> LocalInferenceConfig | VllmConfig:
        if self.config.inference:
            return self.config.inference
        suits = self.device.type == "cuda" and not any(map(self.config.needs_top_p_alone, self.config.envs))
        return VllmConfig() if suits and not self._vllm_problem(VllmConfig()) else LocalInferenceConfig()

    @cached_property
    def objective(self) -> Objective:
        return Objective(self.config.loss)

    @cached_property
    def lora_layers(self) -> tuple[str, ...]:
        if not self.config.lora:
            return ()
        if self.model.adapter:
            raise UserError(f"{self.config.model} is itself an adapter; merge it first with `skerry export`")
        adapted = add_lora(self.model.empty_module(), self.config.lora, 0).targeted_module_names
        return tuple(sorted({name.rpartition(".")[2] for name in adapted}))

    @cached_property
    def hosted_frozen(self) -> list[tuple[FrozenConfig, ModelSource]]:
        """The teachers, sources and judges that have no endpoint."""
        frozen = [s for s in sections(self.config) if isinstance(s, FrozenConfig) and not s.base_url]
        distinct = {(settings.model, settings.revision): settings for settings in frozen}
        return [(settings, find_model(*key)) for key, settings in distinct.items()]

    @cached_property
    def parameter_counts(self) -> ParameterCounts:
        config, module = self.config, self.model.empty_module()
        parameters = module.num_parameters()
        if config.lora:
            with torch.device("meta"):
                add_lora(module, config.lora, 0)
        trained = module.num_parameters(only_trainable=True)
        held = (2 if config.loss.kl_beta and not config.lora else 1) * module.num_parameters()
        if config.critic:
            make_critic(module, config.critic)
            held += module.num_parameters()
            trained += module.num_parameters(only_trainable=True)
        frozen = sum(source.empty_module().num_parameters() for _, source in self.hosted_frozen)
        return ParameterCounts(parameters, held, trained, frozen)

    def require_backend(self) -> None:
        if isinstance(self.inference, VllmConfig) and (problem := self._vllm_problem(self.inference)):
            raise UserError(problem)

    def _vllm_problem(self, settings: VllmConfig) -> str | None:
        config = self.config
        for env in filter(config.uses_live_policy, config.envs):
            if problem := temperature_problem(config.sampling_for(env).temperature, is_trained=True):
                return problem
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
