"""Registering a deployment again, without losing what its team has set in Prefect."""

from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.exceptions import ObjectNotFound

_SCHEDULE_FIELDS = {"schedule", "active", "parameters", "slug"}


def teams_settings(client: SyncPrefectClient, name: str, pool: str) -> dict[str, Any]:
    """Keywords for `create_deployment`, which resets each of these that it is not given."""
    try:
        found = client.read_deployment_by_name(name)
    except ObjectNotFound:
        return {}
    limit = found.global_concurrency_limit
    settings: dict[str, Any] = {
        "schedules": [
            DeploymentScheduleCreate.model_validate(schedule.model_dump(include=_SCHEDULE_FIELDS))
            for schedule in found.schedules
        ],
        "tags": found.tags,
        "concurrency_limit": limit.limit if limit else None,
        "concurrency_options": found.concurrency_options,
    }
    if found.work_pool_name == pool:  # another pool has other queues and variables
        settings |= {"work_queue_name": found.work_queue_name, "job_variables": found.job_variables}
    return settings
