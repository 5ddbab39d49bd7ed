"""JSON files that carry the hash of their own content, so that any changed byte shows."""

import hashlib
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from skerry.errors import Damaged
from skerry.storage.location import Location

Model = TypeVar("Model", bound=BaseModel)

_FORM = b'{"sha256":"%s","content":%s}'
_HASH = slice(11, 75)
_CONTENT = slice(87, -1)


def sealed(value: BaseModel) -> bytes:
    return _sealed(value.model_dump_json().encode())


def read_sealed(file: Location, kind: type[Model]) -> tuple[Model, str]:
    """The value and its hash."""
    stored = file.read_bytes()
    if _sealed(stored[_CONTENT]) != stored:
        raise Damaged(f"{file} does not match its checksum")
    try:
        return kind.model_validate_json(stored[_CONTENT]), stored[_HASH].decode()
    except ValidationError as error:
        raise Damaged(f"{file} is damaged ({error.errors()[0]['msg']})") from error


def _sealed(content: bytes) -> bytes:
    return _FORM % (hashlib.sha256(content).hexdigest().encode(), content)
