from prefect.client.schemas.actions import DeploymentUpdate

from skerry.config.load import load_config
from skerry.flows.deploy import deploy


def test_deploying_again_keeps_what_the_team_has_set_in_prefect(project, prefect):
    config = load_config("config.toml", {"name": "again"})
    deploy(config, cron="0 2 1 1 *")
    first = prefect.read_deployment_by_name("train/again")
    changes = {"job_variables": {"gpus": 2}, "tags": ["team"], "work_queue_name": "urgent", "paused": True}
    prefect.update_deployment(
        first.id, DeploymentUpdate(**changes, work_pool_name=first.work_pool_name, concurrency_limit=3)
    )
    deploy(config.model_copy(update={"steps": 9}))
    second = prefect.read_deployment_by_name("train/again")
    prefect.delete_deployment(first.id)
    assert second.model_dump(include=set(changes)) == changes
    assert second.global_concurrency_limit.limit == 3
    assert [entry.schedule.cron for entry in second.schedules] == ["0 2 1 1 *"]
    assert second.parameters != first.parameters
