"""Registering an exported model in MLflow's model registry."""

import os
from contextlib import suppress
from uuid import uuid4

from skerry.errors import UserError, describe
from skerry.monitors.mlflow_run import RUN_ID_TAG, open_client
from skerry.storage.location import Location


def register_model(name: str, folder: Location, run_id: str, experiment: str, step: int) -> str:
    """Upload the folder to the run's MLflow run, and return the number of the new version of `name`."""
    from mlflow.exceptions import MlflowException

    try:
        client = open_client(os.environ.get("MLFLOW_TRACKING_URI"))
        found = client.get_experiment_by_name(experiment)
        runs = client.search_runs([found.experiment_id], f"tags.`{RUN_ID_TAG}` = '{run_id}'") if found else []
        if not runs:
            raise UserError(f"{folder} is exported, but MLflow has no record of its run to register it under")
        with suppress(MlflowException):  # it exists; any other cause comes up again below
            client.create_registered_model(name)
        # A registered version must never change, so each gets a path of its own.
        info, path = runs[0].info, f"models/step-{step:06d}-{uuid4().hex[:8]}"
        with folder.fetched() as local:
            client.log_artifacts(info.run_id, str(local), path)
        version = client.create_model_version(
            name, f"{info.artifact_uri}/{path}", info.run_id, {"step": step}
        )
    except MlflowException as error:
        raise UserError(
            f"{folder} is exported, but MLflow did not register it ({describe(error)})"
        ) from error
    return str(version.version)
