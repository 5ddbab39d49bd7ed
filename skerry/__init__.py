"""Reinforcement learning and distillation for language models, as Prefect flows."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

from skerry import rewards
from skerry.errors import UserError

if TYPE_CHECKING:
    from skerry.store.islands_status import IslandsStatus
    from skerry.store.status import Status
    from skerry.store.sweep_store import SweepStatus

__all__ = ["UserError", "islands", "rewards", "sweep", "train"]


def train(
    config: str | PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] | Mapping[str, Any] | None = None,
    *,
    fork: str | None = None,
) -> "Status":
    """Train or resume a run, as `skerry train` does, and return its status.

    Args:
        config: A TOML file, a recipe's name, or the same keys as a dict.
        overrides: `{"optimizer.lr": 1e-5}` or `["optimizer.lr=1e-5"]`.
        fork: `RUN[@STEP]`, a checkpoint to start from.

    Raises:
        UserError: For anything that the caller can mend.
    """
    from skerry.flows.launch import launch_flow  # keeps `import skerry` quick

    return launch_flow("train", config, overrides, fork)


def sweep(
    config: str | PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] | Mapping[str, Any] | None = None,
) -> "SweepStatus":
    """Run or resume the config's sweep, as `skerry sweep` does, and return its trials and the best."""
    from skerry.flows.launch import launch_flow

    return launch_flow("sweep", config, overrides)


def islands(
    config: str | PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] | Mapping[str, Any] | None = None,
    *,
    island: str | None = None,
) -> "IslandsStatus | Status":
    """Run or resume the config's islands, as `skerry islands` does, and return their status.

    With `island`, run only that member, here, and return its own status.
    """
    from skerry.config.load import parse_overrides
    from skerry.flows.launch import launch_flow

    if island is None:
        return launch_flow("islands", config, overrides)
    return launch_flow("train", config, dict(parse_overrides(overrides)) | {"island": island})
