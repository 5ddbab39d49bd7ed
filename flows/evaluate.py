"""The flow that scores a model on a config's held-out data."""

from typing import Any

from prefect import flow, get_run_logger
from prefect.artifacts import create_table_artifact
from prefect.client.schemas.objects import State

from skerry.config.schema import Config
from skerry.flows.driver import drive
from skerry.flows.jobs import Deployments
from skerry.flows.parameters import ConfigParameter, OverridesParameter
from skerry.records import EvalRecord
from skerry.run.evaluate import evaluate_config, with_model


@flow(persist_result=False, result_serializer="json", retries=0)
def evaluate(
    config: ConfigParameter, overrides: OverridesParameter = None, model: str | None = None
) -> list[EvalRecord] | State:
    """Score a model on the config's held-out data. The figures are in the log and in a table artifact.

    Args:
        config: A recipe's name, or the URI that `skerry deploy CONFIG` printed.
        overrides: Settings to change, such as `eval.samples=4`.
        model: A hub id, a model's folder or a finished run. By default, the config's model.
    """

    def score(settings: Config) -> list[EvalRecord]:
        records = [record for record, _ in evaluate_config(with_model(settings, model), pools=Deployments())]
        for record in records:
            get_run_logger().info("%s", record)
        table: list[dict[str, Any]] = [r.model_dump(exclude={"step", "metrics"}) | r.metrics for r in records]
        create_table_artifact(table, key="evaluation")
        return records

    return drive(config, overrides, score)
