"""The small values that tasks hand each other. Tokens and tensors stay in the run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PolicyRef:
    """The weights that the sampler serves after a step."""

    step: int
    version: int


@dataclass(frozen=True)
class RolloutsRef:
    groups: int
