"""What a driver and its services tell each other through the store."""

from typing import Any, Literal

from pydantic import BaseModel

from skerry.storage.location import Location

Role = Literal["inference", "trainer", "colocated"]


class Assignment(BaseModel):
    skerry_version: str
    audience: str  # the run and the attempt, which the token is made for
    role: Role
    config: dict[str, Any]
    commit: str | None
    longest_sequence: int
    checkpoint: str | None = None
    node: int = 0
    devices: int = 1


class Address(BaseModel):
    host: str
    port: int

    @property
    def url(self) -> str:
        return f"http://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


def door_file(assignment: Location) -> Location:
    """Where the service says at which address it takes calls."""
    return assignment.parent / f"{assignment.name.removesuffix('.json')}.door.json"


def meeting_file(assignment: Location) -> Location:
    """Where the trainer's rank 0 says at which address the other ranks join it."""
    return assignment.parent / "meeting.json"
