"""The canonical form of a config: what decides a run's result, however it was spelt and wherever it lies."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import BaseModel

from skerry.config.environments import SecRLEnvConfig
from skerry.config.inference import EndpointSettings, FrozenConfig
from skerry.config.references import CODE_KEYS
from skerry.config.schema import Config, EnvConfig, RewardConfig

# Settings that say how long, where or how visibly a run trains. They may change on resume.
_INCIDENTAL: dict[type[BaseModel], set[str]] = {
    Config: {
        *("name", "store", "cache", "steps", "reward_workers"),
        *("trainer", "inference", "checkpoint", "eval", "placement", "sweep", "islands", "island"),
        *("mlflow", "wandb", "prime"),
    },
    EnvConfig: {"eval_data", "timeout_seconds", "max_concurrent", "isolate"},
    SecRLEnvConfig: {"url", "key_env", "key_file", "capacity_seconds", "close_seconds"},
    RewardConfig: {"timeout_seconds", "outage_seconds", "max_concurrent"},
    FrozenConfig: {"base_url", "cache", *EndpointSettings.model_fields},
}
_LOCATIONS = {"model", "data", *CODE_KEYS}


class ResolvedConfig(BaseModel):
    """A config with a fingerprint of the model, data and code that each of its locations held."""

    config: Config
    contents: dict[str, str]
    commit: str | None = None  # of a hub model
    dtype: str  # that the model computed in

    def canonical(self, defaults: Literal["keep", "drop"] = "keep") -> dict[str, Any]:
        """Hashes drop the defaults, so that a setting added in a later release changes none."""
        config = self.config
        envs = [env.model_copy(update={"sampling": config.sampling_for(env)}) for env in config.envs]
        values = canonical(config.model_copy(update={"envs": envs}), self.contents, defaults == "drop")
        return values | ({} if config.optimizer.schedule == "constant" else {"steps": config.steps})

    def differences(self, earlier: "ResolvedConfig") -> list[str]:
        return list(differences(earlier.canonical(), self.canonical()))


def canonical(
    value: Any, contents: Mapping[str, str] = {}, drop_defaults: bool = False, key: str = ""
) -> Any:
    """As JSON values, with each location replaced by its entry in `contents`."""
    if isinstance(value, list | tuple):
        return [canonical(item, contents, drop_defaults, key) for item in value]
    if key in _LOCATIONS and (key == "data" or isinstance(value, str)):
        return contents.get(str(value), str(value))
    if isinstance(value, BaseModel):
        return {
            name: canonical(getattr(value, name), contents, drop_defaults, name)
            for name, field in type(value).model_fields.items()
            if name not in _INCIDENTAL.get(type(value), ())
            and not (drop_defaults and name != "type" and getattr(value, name) == field.default)
        }
    if isinstance(value, dict):  # a free-form table, whose keys name no location
        return {name: canonical(item) for name, item in value.items()}
    return int(value) if isinstance(value, float) and value.is_integer() else value


def differences(old: Any, new: Any, key: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new if old.get("type") == new.get("type") else ["type"]:
            yield from differences(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{key}.{index}")
    elif old != new:
        yield f"{key}: {_brief(old)} -> {_brief(new)}"


def _brief(value: Any) -> str:
    if isinstance(value, list):
        value = [item.get("name", item) if isinstance(item, dict) else item for item in value]
    return repr(value)[:120]
