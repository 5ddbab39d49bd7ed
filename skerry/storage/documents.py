"""Typed JSON files, and folders of numbered ones."""

from typing import TypeVar

from pydantic import BaseModel, ValidationError

from skerry.errors import Damaged
from skerry.storage.location import Location

Model = TypeVar("Model", bound=BaseModel)


def write_model(file: Location, value: BaseModel) -> None:
    file.write_bytes(value.model_dump_json(indent=1).encode())


def read_model(file: Location, kind: type[Model]) -> Model | None:
    try:
        return kind.model_validate_json(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError as error:
        raise Damaged(f"{file} is damaged ({error.errors()[0]['msg']})") from error


def numbered(folder: Location) -> list[tuple[int, Location]]:
    """The entries whose names start with a number, such as `000012.json`, in its order."""
    entries = [(child.name.partition(".")[0], child) for child in folder.children()]
    return sorted(((int(n), child) for n, child in entries if n.isdecimal()), key=lambda entry: entry[0])
