"""Settings of what answers the model between its turns."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeFloat, PositiveFloat

from skerry.config.inference import Url, VariableName
from skerry.config.learning import ImportPath
from skerry.config.section import Section

GROUP_CHECK = "secrlenv_group_check"


class CustomEnvironmentConfig(Section):
    type: Literal["custom"] = "custom"
    import_path: ImportPath
    """A class with `reset`, `step` and optionally `close`."""
    args: dict[str, JsonValue] = {}
    """Keywords for it."""


class SecRLEnvConfig(Section):
    type: Literal["secrlenv"] = "secrlenv"
    url: Url
    """The service. Use HTTPS beyond one machine: only outcomes are signed."""
    key_env: VariableName = "SECRLENV_KEY"
    """The environment variable that holds the grader's key: at least 32 bytes, without the white space around
    it."""
    key_file: str | None = None
    """A file with the key. Replaces `key_env`."""
    task_column: str = "task"
    """Holds the id under which the service knows a row's task."""
    episode_seconds: PositiveFloat = 1800
    """This long after its create, sampling included, an episode ends as `timeout`, and is graded."""
    capacity_seconds: NonNegativeFloat = 600
    """How long a create waits for a service that is full."""
    close_seconds: PositiveFloat = 60
    """How long a close is tried."""


class VerifiersConfig(Section):
    type: Literal["verifiers"] = "verifiers"
    args: dict[str, JsonValue] = {}
    """verifiers' own `[env]` table, less the taskset."""
    allow_host_commands: bool = False
    """Accept a harness that runs the model's commands, which it does on this machine."""


EnvironmentConfig = Annotated[
    CustomEnvironmentConfig | SecRLEnvConfig | VerifiersConfig, Field(discriminator="type")
]
