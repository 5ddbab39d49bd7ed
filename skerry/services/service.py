"""The driver's handle on one service: it keeps it running, and calls it."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol
from uuid import uuid4

import httpx

from skerry.config.placement import PlacementConfig, RoleConfig
from skerry.errors import Refused, TrainerLost, UserError
from skerry.hosts.payloads import to_json
from skerry.jobs.job import Job, JobState
from skerry.jobs.restarts import Restarts
from skerry.jobs.supervisor import Supervisor
from skerry.services.access import authorization
from skerry.services.assignment import Address, Assignment, Role, door_file
from skerry.storage.documents import read_model, write_model
from skerry.storage.location import Location

_START_SECONDS = 120
_PARTNER_SECONDS = 3


class Launcher(Protocol):
    shares_disk: bool

    def start(self, name: str, role: Role, settings: RoleConfig, assignment: Location) -> Job:
        """Asked again for the same assignment, it starts no second job."""


@dataclass(frozen=True)
class Order:
    name: str
    assignment: Assignment
    settings: RoleConfig


@dataclass(frozen=True)
class Contact:
    """One process of a service, ready for calls."""

    url: str
    launch: int


class Replaced(Exception):
    """The process that was called is gone, and another is to take its place."""


class Service:
    def __init__(self, order: Order, launcher: Launcher, folder: Location, settings: PlacementConfig) -> None:
        self.name, self._order, self._launcher, self._folder = order.name, order, launcher, folder
        self.contact: Contact | None = None
        self.answers = False  # the last ping
        self.facts: dict[str, Any] = {}
        self.state = JobState("waiting")
        self.headers = {"Authorization": authorization(order.assignment.audience)}
        self._settings = settings
        self.failure: Exception | None = None
        self.partners = [self]  # those that it cannot work without
        self._url: str | None = None
        self._http = httpx.Client(headers=self.headers, timeout=10, trust_env=False, verify=False)
        # The trainer's state is in its memory, so it is replaced only with the whole attempt.
        limit, began = settings.max_restarts if order.assignment.role == "inference" else 0, time.monotonic()
        restarts = Restarts(limit, progress=lambda: (time.monotonic() - began) // 3600)
        self._supervisor = Supervisor(
            f"The service {self.name}", self._start, settings, restarts, _START_SECONDS, is_service=True
        )
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name=f"skerry-{self.name}", daemon=True)
        self._thread.start()

    def require_alive(self) -> None:
        """One node's own error ends the others too, and it is the one that says why."""
        if failures := [service.failure for service in self.partners if service.failure]:
            if len(self.partners) > 1 and all(isinstance(failure, TrainerLost) for failure in failures):
                time.sleep(_PARTNER_SECONDS)
                failures = [service.failure for service in self.partners if service.failure]
            raise min(failures, key=lambda failure: isinstance(failure, TrainerLost))

    def require(self, contact: Contact) -> None:
        self.require_alive()
        if self._supervisor.launch != contact.launch:
            raise Replaced

    def call(self, contact: Contact, method: str, **arguments: Any) -> Any:
        """Blocks for as long as that process lives. A broken connection never makes a call twice."""
        url, content = (
            f"{contact.url}/call/{uuid4().hex}",
            to_json({"method": method, "arguments": arguments}),
        )
        may_have_arrived = False
        while True:
            self.require(contact)
            try:
                reply = self._http.get(url) if may_have_arrived else self._http.post(url, content=content)
                if may_have_arrived := reply.status_code != 404:
                    outcome = json.loads(reply.raise_for_status().content)
                    if "pending" not in outcome:
                        return self.unpack(outcome)
            except httpx.HTTPError:
                may_have_arrived = True
                time.sleep(0.25)

    def unpack(self, outcome: dict[str, Any]) -> Any:
        if "error" not in outcome:
            return outcome["result"]
        if outcome["kind"] == "user":
            raise (
                Refused(outcome["error"], status)
                if (status := outcome.get("status"))
                else UserError(outcome["error"])
            )
        raise (OSError if outcome["kind"] == "storage" else RuntimeError)(
            f"on {self.name}: {outcome['error']}"
        )

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()
        self.failure = self.failure or UserError(f"the service {self.name} has been stopped")
        was_told = False
        with suppress(httpx.HTTPError):
            was_told = bool(self._url) and self._http.post(f"{self._url}/stop", timeout=3).is_success
        self._supervisor.stop(patience_seconds=10 * was_told)
        self._http.close()

    def _start(self, launch: int) -> Job:
        write_model(file := self._file(launch), self._order.assignment)
        return self._launcher.start(self.name, self._order.assignment.role, self._order.settings, file)

    def _file(self, launch: int) -> Location:
        return self._folder / f"{self.name}-{launch}.json"

    def _watch(self) -> None:
        try:
            while not self._stopping.is_set():
                self._look()
                self._stopping.wait(1 if self.contact else 0.3)
        except Exception as error:
            self.failure, self.answers = error, False

    def _look(self) -> None:
        launch = self._supervisor.launch
        self.answers = self._ping(launch)
        self.state = state = self._supervisor.poll(self.answers)
        if self._supervisor.launch != launch:
            self._url = self.contact = None
        if state.phase == "failed":
            raise UserError(f"the service {self.name} failed: {state.detail}")
        if state.has_ended:
            problem = f"the service {self.name} was lost ({state.detail or state.phase})"
            if self._order.assignment.role == "inference":
                raise UserError(f"{problem}, and placement.max_restarts allows no more restarts")
            raise TrainerLost(problem)

    def _ping(self, launch: int) -> bool:
        try:
            if not self._url and self.state.phase == "running":
                address = read_model(door_file(self._file(launch)), Address)
                self._url = address.url if address else None
            if not self._url:
                return False
            reply = self._http.post(f"{self._url}/health", timeout=min(10, self._settings.lost_seconds / 2))
            if reply.status_code == 401 and not self.contact:
                raise UserError(
                    f"the service {self.name} refuses the token; give every worker one SKERRY_SECRET"
                )
            facts = reply.raise_for_status().json()["facts"]
        except (OSError, httpx.HTTPError):
            return False
        if facts is not None:
            self.facts, self.contact = facts, Contact(self._url, launch)
        return True
