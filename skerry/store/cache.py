"""Where runs share model output."""

from skerry.config.schema import Config
from skerry.home import home_folder
from skerry.storage.location import Location


def shared_cache(config: Config) -> Location:
    store = Location(config.store)
    return Location(config.cache or (store / ".cache" if store.is_remote else home_folder() / "cache"))
