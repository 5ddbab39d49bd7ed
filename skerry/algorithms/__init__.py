"""Algorithms fill the per-token streams of samples; losses turn the streams into a gradient."""

from skerry.algorithms.base import Algorithm
from skerry.algorithms.grpo import Grpo
from skerry.config.schema import GrpoConfig

_ALGORITHMS: dict[str, type[Algorithm]] = {"grpo": Grpo}


def build_algorithm(config: GrpoConfig) -> Algorithm:
    return _ALGORITHMS[config.type]()
