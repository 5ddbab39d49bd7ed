"""Settings of where sampler and trainer run."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from skerry.config.section import Section

CPU_POOL, GPU_POOL = "skerry-cpu", "skerry-gpu"

PoolName = Annotated[str, Field(pattern=r"^[^/%&><]+$")]

_SECRET_NAME = re.compile(r"(^|[_-])(key|token|secret|password)(_id)?$", re.IGNORECASE)


def _refuse_secrets(variables: dict[str, JsonValue]) -> dict[str, JsonValue]:
    environment = variables.get("env")
    for name, value in environment.items() if isinstance(environment, dict) else ():
        is_placeholder = re.fullmatch(r"\{\{ *\$\w+ *\}\}", str(value))  # which the worker fills from its own
        if value and _SECRET_NAME.search(name) and not is_placeholder:
            raise ValueError(f"a config is stored and logged, so set {name} in the workers' environment")
    return variables


class RoleConfig(Section):
    pool: PoolName = GPU_POOL
    """A work pool. Any but the default gets a copy of the service's deployment, `on-POOL`."""
    image: str | None = None
    """By default the pool's."""
    gpus: NonNegativeInt | None = None
    """For each job. By default, as many as the role's devices."""
    job_variables: Annotated[dict[str, JsonValue], AfterValidator(_refuse_secrets)] = {}
    """Passed to the pool's job template. A secret in `env` is refused."""


class InferenceRoleConfig(RoleConfig):
    replicas: PositiveInt = 1
    """Requests go to the least loaded, those with one prompt together."""


class PlacementConfig(Section):
    type: Literal["embedded", "pools", "colocated"] | None = None
    """By default `pools` in a deployment's run, and else `embedded`."""
    inference: InferenceRoleConfig = InferenceRoleConfig()
    """The jobs that sample."""
    trainer: RoleConfig = RoleConfig()
    """The jobs that train. Also the one job of `colocated`."""
    wait_minutes: Annotated[float, Field(gt=0, le=1200)] = 60
    """How long services may wait for their GPUs, and again to load."""
    no_worker_seconds: PositiveFloat = 120
    """How long they may wait on a pool that has no worker. A warning names it at once."""
    lost_seconds: Annotated[float, Field(ge=5)] = 45
    """Driver and service give each other up after this long a silence."""
    max_restarts: NonNegativeInt = 3
    """Of a driver, trainer or trial without a new checkpoint, and of an inference replica within an hour."""
