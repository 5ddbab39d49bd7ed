"""Settings of the things that sample: the policy's backend, and frozen models."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from skerry.config.section import Section


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("a URL starts with http:// or https:// and a host")
    if "@" in parts.netloc or parts.query:
        raise ValueError("a config is stored and logged, so its URLs hold no key; use api_key_env")
    return url.rstrip("/")


Url = Annotated[str, AfterValidator(_check_url)]
VariableName = Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")]


class EndpointSettings(Section):
    api_key_env: VariableName | None = None
    """The environment variable that holds the key, which is never stored or shown."""
    connect_seconds: NonNegativeFloat = 20
    """How long to wait for the server at the start."""
    outage_seconds: NonNegativeFloat = 600
    """How long it may be down, or answer 429 or 5xx, later."""
    timeout_seconds: PositiveFloat = 1800
    """For one request."""
    max_concurrent: PositiveInt = 256
    """Requests at a time."""


class FrozenConfig(EndpointSettings):
    """A frozen model: a teacher, a sampling source or a judge."""

    model: Annotated[str, Field(min_length=1)]
    """Its name at `base_url`; without one, a hub id or a folder for the local engine."""
    base_url: Url | None = None
    """An OpenAI-compatible endpoint."""
    revision: str | None = None
    """Of a hub model. For an endpoint, change it when other weights are served under the same name."""
    cache: bool = True
    """Keep its samples for later runs."""
    max_concurrent: PositiveInt = 32
    """Requests at a time."""


class LocalInferenceConfig(Section):
    type: Literal["local"] = "local"
    max_sequences: PositiveInt = 256
    """Sequences decoded together."""
    cache_gb: PositiveFloat | None = None
    """Room for keys and values. By default 2, or a fifth of the GPU."""


class VllmConfig(EndpointSettings):
    type: Literal["vllm"] = "vllm"
    executable: str = "vllm"
    """Started as a child process."""
    urls: list[Url] = []
    """Servers that are already running, in place of a child process."""
    publish_folder: str | None = None
    """Where weights are put for vLLM to read. The servers must see it under the same path. By default
    `publish/` beside vLLM's log."""
    tensor_parallel_size: PositiveInt = 1
    """GPUs for each server."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    """vLLM's share of a GPU. By default 0.9, or what the trainer leaves."""
    sleep: bool | None = None
    """Give the GPU back while the trainer steps. By default, when the two share one at `max_policy_age` 0."""
    args: list[str] = []
    """Further arguments for `vllm serve`."""

    @model_validator(mode="after")
    def _check_ownership(self) -> Self:
        if self.urls and (self.args or self.tensor_parallel_size > 1 or self.gpu_memory_utilization):
            raise ValueError("servers at `urls` are started by you, so their arguments cannot be set here")
        return self


InferenceConfig = Annotated[LocalInferenceConfig | VllmConfig, Field(discriminator="type")]
