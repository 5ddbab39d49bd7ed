"""Local copies of folders on S3, for the libraries that read only from a disk."""

from collections.abc import Callable
from pathlib import Path

from skerry.hashing import digest
from skerry.home import home_folder
from skerry.storage.location import Location
from skerry.storage.locks import in_turn


class Mirror:
    """A folder that has changed on S3 gets a new copy, so one in use never changes."""

    def __init__(self, source: Location, includes: Callable[[str], bool] = lambda _: True) -> None:
        self.source = source
        found = {name: info for name, info in source.files().items() if includes(name)}
        self.sizes: dict[str, int] = {name: info["size"] for name, info in found.items()}
        key = digest("mirror", [str(source), {n: [i["size"], i.get("ETag")] for n, i in found.items()}])
        self.folder = home_folder() / "mirrors" / key[:24] / source.name

    def fetch(self, wanted: Callable[[str], bool] = lambda _: True) -> Path:
        def missing() -> list[str]:
            return [name for name in self.sizes if wanted(name) and not (self.folder / name).exists()]

        if missing():
            with in_turn(Location(self.folder.parent)):  # a node's ranks download it once
                self.source.copy_files_to(Location(self.folder), missing())
        return self.folder
