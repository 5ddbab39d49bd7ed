"""A critic: a copy of the model with frozen attention, whose head scores bins of the final reward."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from skerry.config.learning import CriticConfig
from skerry.episodes import Sample
from skerry.model.logprobs import predicting_states
from skerry.model.policy import Policy


def make_critic(module: Any, config: CriticConfig) -> None:
    """The head starts at zero, so every estimate starts in the middle of the range."""
    for layer in module.modules():
        if "Attention" in type(layer).__name__:
            layer.requires_grad_(False)
    old = module.get_output_embeddings().weight
    head = nn.utils.skip_init(nn.Linear, old.shape[1], config.bins, device=old.device, dtype=old.dtype)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    module.set_output_embeddings(head)


def bin_logprobs(critic: Policy, batch: Sequence[Sample]) -> tuple[Tensor, int]:
    """[sampled tokens, bins], each from before its token, and how many tokens the model ran on."""
    states, nodes, forwarded = predicting_states(critic, batch)
    is_sampled = torch.from_numpy(np.concatenate([sample.sampled for sample in batch])).to(critic.device)
    states = states.index_select(0, nodes[is_sampled])
    return (critic.logits(states) if critic.tuned else states).log_softmax(-1), forwarded


def expected_rewards(logprobs: Tensor, config: CriticConfig) -> Tensor:
    """[tokens, bins] -> [tokens]"""
    edges = _edges(config, logprobs)
    return logprobs.exp() @ ((edges[:-1] + edges[1:]) / 2)


def target_distributions(rewards: Tensor, config: CriticConfig) -> Tensor:
    """[tokens] -> [tokens, bins]: each bin's share of a Gaussian around the reward, cut to the range."""
    edges = _edges(config, rewards)
    mass = torch.special.ndtr((edges - rewards[:, None]) / (config.sigma * (edges[1] - edges[0]))).diff()
    return mass / mass.sum(-1, keepdim=True)


def _edges(config: CriticConfig, like: Tensor) -> Tensor:
    return torch.linspace(*config.reward_range, config.bins + 1, device=like.device)
