"""Registering skerry's deployments, and a user's config, with a Prefect server."""

import json
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, WorkPoolCreate
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectAlreadyExists
from prefect.settings import get_current_settings
from pydantic import ValidationError

from skerry.config.members import keeps_apart, launchers_view, own_config, private_envs
from skerry.config.placement import CPU_POOL, GPU_POOL
from skerry.config.remote import upload_config
from skerry.config.schema import Config, EnvConfig
from skerry.config.sources import GymData, TasksetData
from skerry.errors import UserError, describe
from skerry.flows.launch import require_answer
from skerry.flows.orchestration import as_outage, pool_problem
from skerry.flows.redeploying import teams_settings
from skerry.hashing import digest
from skerry.model.source import find_model
from skerry.run.plan import Plan
from skerry.storage.location import Location
from skerry.sync.islands_run import agreed_info
from skerry.terminal import show

_PACKAGE = Path(__file__).parents[1]


def deploy(
    config: Config | None,
    *,
    cron: str | None = None,
    timezone: str | None = None,
    included: Sequence[Path] = (),
    pool_type: str = "process",
    image: str | None = None,
) -> None:
    if not get_current_settings().api.url:
        raise UserError("deployments need a Prefect server; set PREFECT_API_URL or choose a Prefect profile")
    if config is None and (cron or included):
        raise UserError("--cron and --include go with a config")
    if config and config.name == "default":
        raise UserError("a config's deployment takes its name, so that cannot be 'default'")
    schedule = _schedule(cron, timezone) if cron else None
    with get_client(sync_client=True) as client, as_outage():
        require_answer(client)
        uri = _upload(config, included) if config else None
        for pool in (CPU_POOL, GPU_POOL):
            _create_pool(client, pool, pool_type, image)
        for entry in yaml.safe_load((_PACKAGE / "prefect.yaml").read_bytes())["deployments"]:
            show(f"Deployment {_register(client, entry)}")
        if config:
            kind = (
                "train"
                if config.island
                else "sweep"
                if config.sweep
                else "islands"
                if config.islands
                else "train"
            )
            entry = {
                "name": "-".join(filter(None, [config.name, config.island])),
                "entrypoint": f"skerry.flows.{kind}.{kind}",
                "parameters": {"config": uri, "overrides": []},
            }
            name = _register(client, entry | {"work_pool": {"name": CPU_POOL}}, schedule)
            show(f"Deployment {name}" + (f", scheduled for {cron!r} ({timezone or 'UTC'})" if cron else ""))
        for problem in filter(None, [pool_problem(client, pool) for pool in (CPU_POOL, GPU_POOL)]):
            show(f"Note: {problem}")
    if uri:
        show(f"Config: {uri}")


def _schedule(cron: str, timezone: str | None) -> DeploymentScheduleCreate:
    try:
        return DeploymentScheduleCreate(schedule=CronSchedule(cron=cron, timezone=timezone or "UTC"))
    except ValidationError as error:
        raise UserError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


def _upload(config: Config, included: Sequence[Path]) -> str:
    """What would fail at night fails now. The URI holds a hash, so a run's config never changes under it."""
    readable = _checked(config)
    store = Location(readable.store)
    try:
        values = upload_config(config, included, readable) | {"store": str(Location(config.store))}
        file = store / ".uploads" / digest("config", values)[:24] / f"{config.name}.json"
        file.write_bytes(json.dumps(values, indent=1).encode())
    except OSError as error:
        raise UserError(f"the store {store} cannot be written to ({describe(error)})") from error
    if not store.is_remote:
        show(f"Note: the store {store} is a folder, so every worker must see it under that path")
    return str(file)


def _checked(config: Config) -> Config:
    """The config with only the envs whose files may be uploaded, and with the store that takes them."""
    if not (config.island and keeps_apart(config, config.island)):
        for env in private_envs(config):
            _require_no_task_text(env)
    if config.islands and config.island:
        own = own_config(config)
        Plan(own)
        store = config.islands.member(config.island).store or config.store
        return config.model_copy(update={"envs": own.envs, "store": store})
    if config.islands:
        agreed_info(config, find_model(config.model, config.revision))
    if (view := launchers_view(config)).envs:
        Plan(view)
    return view


def _require_no_task_text(env: EnvConfig) -> None:
    telling = {
        "system_prompt": env.system_prompt,
        "prompt_template": env.prompt_template,
        "generated data": any(isinstance(s, GymData | TasksetData) for s in (env.data, env.eval_data)),
        "args": any(getattr(section, "args", None) for section in [env.environment, *env.rewards]),
    }
    for key in filter(telling.get, telling):
        raise UserError(
            f"the config goes to the shared store, and would take the {key} of the private env {env.name!r} "
            "there; put that into its files, or start its island from a config of its own"
        )


def _create_pool(client: SyncPrefectClient, name: str, kind: str, image: str | None) -> None:
    """One that exists is the team's own, and stays as it is."""
    template = json.loads((_PACKAGE / "pools" / f"{kind}.json").read_bytes())
    if image:
        template["variables"]["properties"]["image"]["default"] = image
    if name == CPU_POOL:  # Docker needs NVIDIA's toolkit even for a request of no GPU
        template["job_configuration"].get("container_create_kwargs", {}).pop("device_requests", None)
    try:
        client.create_work_pool(WorkPoolCreate(name=name, type=kind, base_job_template=template))
        show(f"Work pool {name} ({kind})")
    except ObjectAlreadyExists:
        show(f"Work pool {name} exists, and is left as it is")


def _register(
    client: SyncPrefectClient, entry: dict[str, Any], schedule: DeploymentScheduleCreate | None = None
) -> str:
    """Without a schedule, those that the deployment has are kept."""
    flow = pkgutil.resolve_name(entry["entrypoint"])
    name, pool = f"{flow.name}/{entry['name']}", entry["work_pool"]["name"]
    settings = teams_settings(client, name, pool)
    if schedule:
        settings["schedules"] = [schedule]
    client.create_deployment(
        client.create_flow(flow),
        entry["name"],
        description=flow.description.partition("\n\n")[0],
        entrypoint=entry["entrypoint"],
        parameters=entry.get("parameters", {}),
        parameter_openapi_schema=flow.parameters.model_dump_for_openapi(),
        work_pool_name=pool,
        pull_steps=[],
        **settings,
    )
    return name
