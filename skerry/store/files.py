"""File operations that leave either the old state or the new one when the process or the machine dies."""

import os
import shutil
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from skerry.errors import UserError

Model = TypeVar("Model", bound=BaseModel)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    sync(partial)
    partial.replace(path)
    sync(path.parent)


def write_model(path: Path, value: BaseModel) -> None:
    write_atomically(path, value.model_dump_json(indent=1).encode())


def read_model(path: Path, kind: type[Model]) -> Model | None:
    try:
        return kind.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError as error:
        raise UserError(f"{path} is damaged ({error.errors()[0]['msg']})") from error


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def numbered(folder: Path) -> list[tuple[int, Path]]:
    """The entries whose names start with a number, such as `000012.json`, in its order."""
    entries = [(path.name.partition(".")[0], path) for path in folder.glob("[0-9]*")]
    return sorted((int(number), path) for number, path in entries if number.isdecimal())
