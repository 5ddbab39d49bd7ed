"""The folder that holds the embedded Prefect and MLflow databases."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from skerry.errors import UserError, describe


def home_folder() -> Path:
    folder = Path(os.environ.get("SKERRY_HOME") or "~/.skerry").expanduser().absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create {folder} ({describe(error)}); set SKERRY_HOME") from error
    return folder


@contextmanager
def migrating(database: Path) -> Iterator[None]:
    """Guard a SQLite database's migrations, which take no lock themselves and may be killed half-way."""
    unfinished = database.with_suffix(".creating")
    with FileLock(database.with_suffix(".lock")):
        if unfinished.exists():
            for part in database.parent.glob(f"{database.name}*"):
                part.unlink()
        if not database.exists():
            unfinished.touch()
        yield
        unfinished.unlink(missing_ok=True)
