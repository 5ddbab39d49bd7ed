"""Settings of the services that show a run. None holds a key, and all may change on resume."""

from typing import Annotated

from pydantic import Field, NonNegativeInt

from skerry.config.inference import Url
from skerry.config.section import Section


class MlflowConfig(Section):
    enabled: bool = True
    """Report to `MLFLOW_TRACKING_URI`, or else to the embedded MLflow."""
    experiment: str = "skerry"
    """The experiment that holds the run."""
    tags: dict[str, str] = {}
    """Further tags of the run."""
    samples: NonNegativeInt = 16
    """Episodes in the table of each step and evaluation. 0 on an island with a store of its own."""
    ui_url: Url | None = None
    """The server's address for a browser, in links. By default `MLFLOW_TRACKING_URI`."""


class WandbConfig(Section):
    project: Annotated[str, Field(pattern=r"^[^/\\#?%:]+$", max_length=128)] = "skerry"
    """The project that holds the run."""
    entity: str | None = None
    """The user or team that owns the project. By default `WANDB_ENTITY`, or the key's own."""
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] = []
    """Tags of the run."""
    offline: bool = False
    """Write to `SKERRY_HOME/wandb` for a later `wandb sync`, as `WANDB_MODE=offline` does."""
    samples: NonNegativeInt = 16
    """Episodes in the table of each step and evaluation. 0 on an island with a store of its own."""


class PrimeConfig(Section):
    team_id: str | None = None
    """The team that owns the run. By default `PRIME_TEAM_ID`."""
    samples: NonNegativeInt = 16
    """Episodes that are sent of each step and evaluation. 0 on an island with a store of its own."""
