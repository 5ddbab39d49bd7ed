"""Algorithms fill the per-token streams of samples; losses turn the streams into a gradient."""

from typing import Any

from skerry.algorithms.base import Algorithm
from skerry.algorithms.echo import Echo
from skerry.algorithms.grpo import Grpo
from skerry.algorithms.hierarchical_grpo import HierarchicalGrpo
from skerry.algorithms.max_rl import MaxRl
from skerry.algorithms.opd import Opd
from skerry.algorithms.opsd import Opsd
from skerry.algorithms.rae import Rae
from skerry.algorithms.rloo import Rloo
from skerry.algorithms.sao import Sao
from skerry.algorithms.sft import Sft
from skerry.config.learning import AlgorithmConfig
from skerry.errors import UserError
from skerry.user_code import blaming, import_object

__all__ = ["Algorithm", "build_algorithm"]

_BUILT_IN: dict[str, Any] = {
    "grpo": Grpo,
    "rloo": Rloo,
    "max_rl": MaxRl,
    "echo": Echo,
    "rae": Rae,
    "hierarchical_grpo": HierarchicalGrpo,
    "sft": Sft,
    "opd": Opd,
    "opsd": Opsd,
    "sao": Sao,
}


def build_algorithm(config: AlgorithmConfig) -> Algorithm:
    if config.type != "custom":
        return _BUILT_IN[config.type](**{key: value for key, value in config if key != "type"})
    kind = import_object(config.import_path)
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise UserError(f"{config.import_path} is not a subclass of skerry.algorithms.Algorithm")
    with blaming("algorithm", config.import_path):
        return kind(**config.args)
