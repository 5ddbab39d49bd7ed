"""One island's view of a config."""

from collections.abc import Callable

from pydantic import ValidationError

from skerry.config.islands import MemberConfig
from skerry.config.messages import explain
from skerry.config.schema import Config, EnvConfig
from skerry.errors import UserError
from skerry.hashing import derive_seed
from skerry.storage.location import Location

_REPLACED = {"groups_per_step", "trainer", "inference", "placement"}


def own_config(config: Config) -> Config:
    """What this process trains by: its island's config if it is one."""
    return member_config(config, config.island) if config.island else config


def member_config(config: Config, name: str) -> Config:
    """A run of its own, on its envs and in its store, with a seed that no other island has."""
    assert config.islands is not None
    member, values = config.islands.member(name), config.model_dump(exclude_unset=True, exclude_none=True)
    values |= member.model_dump(include=_REPLACED, exclude_unset=True, exclude_none=True)
    values |= {
        "name": name,
        "island": name,
        "store": str(Location(member.store or config.store) / config.name / "islands"),
        "seed": derive_seed(config.seed, "island", name),
        "envs": [env for env in values["envs"] if member.envs is None or env["name"] in member.envs],
        "placement": {"type": config.placement.type} | values.get("placement", {}),
        "sweep": None,
    }
    values["islands"] |= {
        "members": [other.name for other in config.islands.members],
        "shared": str(Location(config.store) / config.name),
    }
    if keeps_apart(config, name):  # a cache holds completions, and the others may share it
        values |= {"cache": None}
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise UserError(f"island {name!r}: {explain(error, values)}") from None


def keeps_apart(config: Config, name: str) -> bool:
    """Whether the island has a store of its own, so that none of its text may reach the shared one."""
    store = config.islands.member(name).store if config.islands else None
    return store is not None and str(Location(store)) != str(Location(config.store))


def private_envs(config: Config) -> list[EnvConfig]:
    """Those that only islands with stores of their own train on."""
    return _only_of(config, lambda member: keeps_apart(config, member.name))


def launchers_view(config: Config) -> Config:
    """With only the envs whose files are at hand and may be shared."""
    far = _only_of(config, lambda member: member.by_hand or keeps_apart(config, member.name))
    return with_envs(config, [env for env in config.envs if env not in far])


def with_envs(config: Config, envs: list[EnvConfig]) -> Config:
    """There may be none. The members lose their lists, which might name the others."""
    members = [m.model_copy(update={"envs": None}) for m in config.islands.members] if config.islands else []
    islands = config.islands and config.islands.model_copy(update={"members": members})
    return config.model_copy(update={"envs": envs, "islands": islands})


def require_nothing_private(config: Config) -> None:
    """For a run that is no island, and would put every env's rollouts into the shared store."""
    for env in private_envs(config) if not config.island else ():
        raise UserError(
            f"env {env.name!r} belongs to an island with a store of its own, but this run would write it to "
            f"{config.store}; use `skerry islands`, or --set islands=null if that is meant"
        )


def _only_of(config: Config, is_counted: Callable[[MemberConfig], bool]) -> list[EnvConfig]:
    members = config.islands.members if config.islands else []
    owners = {env.name: [m for m in members if m.envs is None or env.name in m.envs] for env in config.envs}
    return [env for env in config.envs if owners[env.name] and all(map(is_counted, owners[env.name]))]
