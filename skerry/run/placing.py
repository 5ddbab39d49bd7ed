"""Choosing between this process and services."""

from pathlib import Path
from uuid import uuid4

from skerry.config.inference import VllmConfig
from skerry.config.schema import Config
from skerry.errors import UserError
from skerry.hosts.blueprint import Blueprint
from skerry.hosts.host import Host
from skerry.hosts.placement import Placement
from skerry.inference.compute import Compute
from skerry.services.dispatched import Dispatched
from skerry.services.fleet import ProcessLauncher
from skerry.services.service import Launcher
from skerry.storage.location import Location


def is_embedded(config: Config) -> bool:
    return config.placement.type in (None, "embedded")


def require_placeable(config: Config) -> None:
    placement = config.placement
    if placement.type in ("embedded", "colocated") and config.trainer.nodes > 1:
        raise UserError("trainer.nodes starts a job for each node, so it needs placement.type = 'pools'")
    if placement.type == "colocated" and placement.inference.replicas > 1:
        raise UserError("a colocated job has one sampler; for replicas, set placement.type = 'pools'")
    if placement.type == "pools" and isinstance(config.inference, VllmConfig) and config.inference.urls:
        raise UserError(
            "on pools skerry starts vLLM itself; for inference.urls, use placement.type = 'colocated'"
        )


def place(
    blueprint: Blueprint,
    compute: Compute,
    pools: Launcher | None,
    root: Location,
    audience: str,
    trains: bool = True,
) -> Placement:
    """`pools` starts jobs on work pools. An embedded trainer on several devices is a local service."""
    if is_embedded(blueprint.config) and (blueprint.devices == 1 or not trains):
        return Host(blueprint, compute, Path(root) if trains and not root.is_remote else None, trains=trains)
    launcher = ProcessLauncher() if is_embedded(blueprint.config) or pools is None else pools
    return Dispatched(blueprint, launcher, root / "services" / uuid4().hex[:12], audience, trains)
