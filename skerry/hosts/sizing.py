"""Estimating a run's memory, and what that leaves for vLLM."""

import os
from math import prod

import torch
from pydantic import BaseModel

from skerry.config.inference import VllmConfig
from skerry.errors import UserError
from skerry.hosts.blueprint import Blueprint
from skerry.inference.cache import cache_shape
from skerry.inference.local import cache_bytes
from skerry.inference.vllm_process import Serving
from skerry.model.cpu import MOST_PACKED_BYTES
from skerry.model.logprobs import CHUNK_LOGITS, KEPT_CHUNKS
from skerry.model.tree import most_nodes
from skerry.trainer.trainer import micro_batch_tokens

_GPU_SLACK_GB = 4  # two CUDA contexts, and fragmentation


class Estimate(BaseModel):
    """In GB."""

    parameters: int
    trained_parameters: int
    state_gb: float  # weights, gradients and Adam's moments
    activations_gb: float
    sampler_gb: float  # a step's keys and values, and vLLM's own weights
    frozen_gb: float  # teachers, sources and judges that the local engine loads
    total_gb: float  # with sampler and trainer on one device
    checkpoint_gb: float


def estimate(blueprint: Blueprint, device: torch.device, dtype: torch.dtype) -> Estimate:
    config, width = blueprint.config, dtype.itemsize
    parameters, held, trained, frozen_parameters = blueprint.parameter_counts
    state = held * width + trained * (12 if width == 4 else 16)

    shape = blueprint.model.config.get_text_config()
    inner = getattr(shape, "intermediate_size", None) or 4 * shape.hidden_size
    layer, layers = 12 * shape.hidden_size + 4 * inner, shape.num_hidden_layers
    per_token = (
        layers * shape.hidden_size + 2 * layer if config.trainer.activation_checkpointing else layers * layer
    )
    longest = blueprint.longest_sequence
    in_a_tree = most_nodes(micro_batch_tokens(config.trainer, device), longest - config.sampling.max_tokens)
    tokens = max(longest, int(in_a_tree))
    logits = (
        min(tokens * shape.vocab_size, KEPT_CHUNKS * CHUNK_LOGITS[device.type])
        + 3 * CHUNK_LOGITS[device.type]
    )
    activations = tokens * per_token * width + 4 * logits

    step_tokens = config.groups_per_step * (longest + config.group_size * config.sampling.max_tokens)
    cache = step_tokens * 2 * prod(cache_shape(shape)) * width
    if isinstance(blueprint.inference, VllmConfig):
        sampler = 0.0 if blueprint.inference.urls else parameters * width + cache
    else:
        sampler = (
            min(cache, cache_bytes(blueprint.inference, blueprint.device))
            if device == blueprint.device
            else cache
        )
        if device.type == "cpu" and parameters * width <= MOST_PACKED_BYTES:
            sampler += parameters * width
    frozen_cache = sum(2 * prod(cache_shape(source.config)) for _, source in blueprint.hosted_frozen)
    frozen = width * (frozen_parameters + step_tokens * frozen_cache)
    return Estimate(
        parameters=parameters,
        trained_parameters=trained,
        state_gb=state / 1e9,
        activations_gb=activations / 1e9,
        sampler_gb=sampler / 1e9,
        frozen_gb=frozen / 1e9,
        total_gb=(state + activations + sampler + frozen) / 1e9
        + (_GPU_SLACK_GB if device.type == "cuda" else 0),
        checkpoint_gb=trained * 12 / 1e9,
    )


def plan_serving(blueprint: Blueprint, settings: VllmConfig, beside_trainer: bool = True) -> Serving:
    """vLLM takes GPUs of its own if there are enough, and else shares the trainer's."""
    config, gpus, share, sleeps = blueprint.config, [], 0.9, bool(settings.sleep) and beside_trainer
    if blueprint.device.type == "cuda" and not settings.urls:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        names = [visible[i] if visible[0] else str(i) for i in range(torch.cuda.device_count())]
        first = blueprint.device.index or 0 if blueprint.devices == 1 else 0
        own = names[first : first + blueprint.devices] if beside_trainer else []
        gpus = sorted(names, key=own.__contains__)[: settings.tensor_parallel_size]
        if set(own) & set(gpus):
            sleeps = not config.max_policy_age if settings.sleep is None else settings.sleep
            needs = estimate(blueprint, blueprint.device, blueprint.dtype)
            taken = (
                needs.state_gb / blueprint.devices
                + needs.frozen_gb
                + (0 if sleeps else needs.activations_gb)
                + _GPU_SLACK_GB
            )
            share = min(
                share, 1 - taken * 1e9 / torch.cuda.get_device_properties(blueprint.device).total_memory
            )
            if share < 0.05 and not settings.gpu_memory_utilization:
                raise UserError(
                    f"the trainer needs about {taken:.0f} GB, which leaves vLLM no room on its GPU"
                )
    return Serving(
        model=blueprint.model,
        dtype=blueprint.dtype_name,
        # Scoring a whole sequence asks for one token more.
        context_length=min(max(blueprint.longest_sequence + 1, 128), blueprint.model.context_length or 2**62),
        lora_rank=config.lora.rank if config.lora else None,
        lora_layers=blueprint.lora_layers,
        top_k=max(config.sampling_for(env).top_k for env in config.envs),
        gpus=tuple(gpus),
        gpu_share=settings.gpu_memory_utilization or share,
        sleeps=sleeps,
    )
