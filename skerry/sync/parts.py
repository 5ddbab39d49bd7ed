"""The tensors that islands train, and how they are cut into fragments and files."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any, TypeVar

import torch
from torch import Tensor

from skerry.config.islands import Role
from skerry.config.schema import Config
from skerry.errors import UserError
from skerry.hashing import derive_seed
from skerry.model.critic import make_critic
from skerry.model.lora import add_lora
from skerry.storage.location import in_threads
from skerry.store.rounds import IslandsInfo, Part

T = TypeVar("T")
Trained = dict[Role, dict[str, Tensor]]

PART_VALUES = 2**22  # a file holds no more, unless one tensor does


def trained_tensors(config: Config, load: Callable[[], Any]) -> Trained:
    """As a trainer would start with them. `load` gives a new copy of the model."""
    roles: list[Role] = ["actor", "critic"] if config.critic else ["actor"]
    found: Trained = {}
    for role in roles:
        module = load().requires_grad_()
        with torch.device(module.device):
            if config.lora:
                add_lora(module, config.lora, derive_seed(config.seed, "lora"))
            if config.critic and role == "critic":
                make_critic(module, config.critic)
        found[role] = {name: p.detach() for name, p in module.named_parameters() if p.requires_grad}
    return found


def cut(trained: Trained, fragments: int) -> list[Part]:
    """Each role's tensors go, largest first, to the fragment that is smallest so far."""
    if fragments > len(trained["actor"]):
        raise UserError(
            f"islands.fragments is {fragments}, but only {len(trained['actor'])} tensors are trained"
        )
    parts: list[Part] = []
    for role, tensors in trained.items():
        totals, open_parts = [0] * fragments, dict[int, Part]()
        for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].numel(), item[0])):
            fragment, size = totals.index(min(totals)), prod(tensor.shape)
            if fragment not in open_parts or open_parts[fragment].size + size > PART_VALUES:
                open_parts[fragment] = Part(role=role, fragment=fragment, shapes={})
                parts.append(open_parts[fragment])
            open_parts[fragment].shapes[name] = list(tensor.shape)
            totals[fragment] += size
    return parts


def for_parts(info: IslandsInfo, parts: Iterable[int], work: Callable[[int], T]) -> dict[int, T]:
    """Several at once, so that hashing and waiting for the store overlap.

    Together they are no larger than the model's largest part or two usual ones, which bounds the memory.
    """
    sizes = [part.size for part in info.parts]
    room, taken, waves = max(2 * PART_VALUES, *sizes), 0, list[list[int]]()
    for part in parts:
        if not waves or taken + sizes[part] > room:
            waves.append([])
            taken = 0
        waves[-1].append(part)
        taken += sizes[part]
    return {part: done for wave in waves for part, done in zip(wave, in_threads(work, wave), strict=True)}


def joined(part: Part, tensors: dict[str, Tensor]) -> Tensor:
    return torch.cat([tensors[name].flatten().float() for name in part.shapes])


def separated(part: Part, values: Tensor) -> dict[str, Tensor]:
    pieces = values.split([prod(shape) for shape in part.shapes.values()])
    return {name: piece.view(shape) for (name, shape), piece in zip(part.shapes.items(), pieces, strict=True)}
