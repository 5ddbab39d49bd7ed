"""Which services a config needs."""

from importlib.metadata import version
from typing import Any

from skerry.config.inference import VllmConfig
from skerry.config.placement import RoleConfig
from skerry.config.references import code_references
from skerry.config.remote import local_models, relocated, upload
from skerry.hosts.blueprint import Blueprint
from skerry.model.source import ModelSource
from skerry.services.assignment import Assignment, Role
from skerry.services.service import Order
from skerry.storage.location import Location

_LONGEST_FOR_A_JUDGE = 32768


def write_orders(
    blueprint: Blueprint, audience: str, checkpoint: Location | None, trains: bool, shares_disk: bool
) -> list[Order]:
    config, placement = blueprint.config, blueprint.config.placement
    needs_upload = not shares_disk and Location(config.store).is_remote
    moved = upload(config, local_models(config), code_references(config.loss)) if needs_upload else {}
    values = relocated(config.model_copy(update={"sweep": None}), moved)
    sampler_gpus = config.inference.tensor_parallel_size if isinstance(config.inference, VllmConfig) else 1

    def order(name: str, role: Role, settings: RoleConfig, gpus: int, **fields: Any) -> Order:
        common = {
            "config": values,
            "commit": blueprint.model.commit,
            "longest_sequence": blueprint.longest_sequence,
        }
        assignment = Assignment(
            skerry_version=version("skerry"), audience=audience, role=role, **common | fields
        )
        return Order(
            name, assignment, settings.model_copy(update={"gpus": gpus} if settings.gpus is None else {})
        )

    orders = []
    fields: dict[str, Any]
    if trains:
        role: Role = "trainer" if placement.type == "pools" else "colocated"
        devices, saved = blueprint.devices, str(checkpoint) if checkpoint else None
        for node in range(config.trainer.nodes):
            fields = {"node": node, "devices": devices, "checkpoint": saved}
            orders.append(order(f"trainer-{node}", role, placement.trainer, devices, **fields))
        if role == "colocated":
            return orders
    if any(config.uses_live_policy(env) or env.eval_data for env in config.envs):
        own = _serving(values, blueprint.model)
        for replica in range(placement.inference.replicas):
            orders.append(
                order(f"inference-{replica}", "inference", placement.inference, sampler_gpus, config=own)
            )
    for index, (settings, source) in enumerate(blueprint.hosted_frozen):
        frozen = _serving(values, source) | {"model": moved.get(settings.model, settings.model), "lora": None}
        longest = max(blueprint.longest_sequence, min(source.context_length or 2**62, _LONGEST_FOR_A_JUDGE))
        fields = {"config": frozen, "commit": source.commit, "longest_sequence": longest}
        orders.append(order(f"frozen-{index}-0", "inference", placement.inference, sampler_gpus, **fields))
    return orders


def _serving(values: dict[str, Any], model: ModelSource) -> dict[str, Any]:
    """Only the local engine can merge an adapter as it loads."""
    return values | ({"inference": {"type": "local"}} if model.adapter else {})
