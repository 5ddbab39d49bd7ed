"""A service's process: `main ASSIGNMENT [LOCAL_RANK]`. A node's first rank has the door and starts the rest.

torchrun is not used, because its ranks meet on every interface and outlive an agent that is killed.
"""

import asyncio
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from importlib import import_module
from importlib.metadata import version
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from skerry.concurrency import cancel
from skerry.config.remote import fetch_code
from skerry.config.schema import Config
from skerry.errors import Interrupted, UserError
from skerry.inference.compute import Compute
from skerry.jobs.process import ProcessJob, reported_to_parent
from skerry.libraries import configure_libraries
from skerry.processes import python_command, threads_for_each
from skerry.services.access import listen
from skerry.services.assignment import Address, Assignment, door_file, meeting_file
from skerry.services.door import Door
from skerry.storage.documents import read_model, write_model
from skerry.storage.location import Location
from skerry.terminal import printed_warnings

if TYPE_CHECKING:
    from skerry.hosts.blueprint import Blueprint
    from skerry.hosts.ranks import Ranks


class _Service:
    def __init__(self, file: Location, local_rank: int) -> None:
        assignment = read_model(file, Assignment)
        if assignment is None:
            raise UserError(f"{file} does not exist on this worker; every worker must reach the run's store")
        if assignment.skerry_version != version("skerry"):
            raise UserError(
                f"the driver has skerry {assignment.skerry_version}, and this worker {version('skerry')}"
            )
        self._file, self._assignment, self._local_rank = file, assignment, local_rank
        self._config = Config.model_validate(fetch_code(assignment.config))
        self._rank = assignment.node * assignment.devices + local_rank
        self._size = 1 if assignment.role == "inference" else assignment.devices * self._config.trainer.nodes
        if assignment.devices > 1:
            os.environ.update(threads_for_each(assignment.devices))

    async def run(self) -> None:
        door, compute, listener = Door(self._assignment.audience), Compute(), listen()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, door.close, SystemExit(128 + number))
        others = [
            ProcessJob(python_command("skerry.services.main", self._file, rank), print)
            for rank in range(1, self._assignment.devices)
        ]
        async with door.open(listener), AsyncExitStack() as stack:
            write_model(door_file(self._file), _address(listener))
            tasks = [
                asyncio.create_task(work)
                for work in (self._load(door, compute, stack), self._watch(door, others))
            ]
            for task in tasks:
                task.add_done_callback(door.close_on_error)
            try:
                await door.closing
            except Exception:  # the loss of another rank shows here as a broken connection
                await asyncio.sleep(bool(others))
                _require_running(others)
                raise
            finally:
                await cancel(tasks)

    def follow(self, on_ready: Callable[[], object] = lambda: None) -> None:
        from skerry.hosts.training import Training

        blueprint, ranks = self._prepare()
        training = Training(blueprint, self._checkpoint(), ranks)
        on_ready()
        while True:
            with suppress(UserError, Interrupted):  # rank 0 has met the same, and reports it
                training.follow()

    async def _load(self, door: Door, compute: Compute, stack: AsyncExitStack) -> None:
        if self._rank:
            ready: Any = SimpleNamespace(facts={})
            await compute.run(self.follow, lambda: setattr(door, "duties", ready))
        await compute.run(import_module, "skerry.services.duties")  # seconds, in which the door must answer
        from skerry.hosts.host import Host
        from skerry.services.duties import HostDuties

        blueprint, ranks = await compute.run(self._prepare)
        role = self._assignment.role
        host = Host(blueprint, compute, trains=role != "inference", samples=role != "trainer", ranks=ranks)
        stack.push_async_callback(host.aclose)
        await host.start(self._checkpoint())
        door.duties = HostDuties(host, blueprint, compute)

    async def _watch(self, door: Door, others: list[ProcessJob]) -> None:
        opened_at, patience = time.monotonic(), self._config.placement.lost_seconds
        while time.monotonic() < (door.called_at or opened_at + 10) + patience:
            _require_running(others)
            await asyncio.sleep(0.5)
        if door.called_at is None:
            raise UserError(
                "no call of the driver's has arrived. Unless the driver is gone, check that its machine "
                "reaches this one at SKERRY_ADDRESS (loopback if unset), and that both share SKERRY_SECRET."
            )
        print("The driver has fallen silent, so this service ends.")
        door.close()

    def _prepare(self) -> tuple["Blueprint", "Ranks | None"]:
        from skerry.hosts.blueprint import Blueprint
        from skerry.model.source import find_model

        config, assignment = self._config, self._assignment
        blueprint = Blueprint(
            config, find_model(config.model, assignment.commit), assignment.longest_sequence
        )
        return blueprint, self._meet(blueprint) if self._size > 1 else None

    def _meet(self, blueprint: "Blueprint") -> "Ranks":
        import torch

        from skerry.hosts.ranks import Ranks

        device, devices = blueprint.device, self._assignment.devices
        if device.type == "cuda":
            if devices > torch.cuda.device_count():
                raise UserError(
                    f"trainer.devices is {devices}, but torch sees {torch.cuda.device_count()} GPUs"
                )
            device = torch.device("cuda", self._local_rank)
        with listen() as listener:
            own = _address(listener)
            if self._rank == 0:
                write_model(meeting_file(self._file), own)
                return Ranks(0, self._size, device, own.host, listener)
        while (leader := read_model(meeting_file(self._file), Address)) is None:
            time.sleep(0.5)
        return Ranks(self._rank, self._size, device, own.host, (leader.host, leader.port))

    def _checkpoint(self) -> Location | None:
        return Location(self._assignment.checkpoint) if self._assignment.checkpoint else None


def _address(listener: Any) -> Address:
    host, port, *_ = listener.getsockname()
    return Address(host=host, port=port)


def _require_running(others: list[ProcessJob]) -> None:
    for rank, state in enumerate([job.state() for job in others], 1):
        if state.phase == "failed":
            raise UserError(state.detail)
        if state.has_ended:
            raise ChildProcessError(f"this node's rank {rank} has ended ({state.detail})")


def main() -> None:
    configure_libraries()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    local_rank, code = int(sys.argv[2]) if sys.argv[2:] else 0, 0
    try:
        with reported_to_parent(), printed_warnings():
            service = _Service(Location(sys.argv[1]), local_rank)
            service.follow() if local_rank else asyncio.new_event_loop().run_until_complete(service.run())
    except SystemExit as error:
        code = error.code if isinstance(error.code, int) else 1
    except BaseException:
        traceback.print_exc()
        code = 1
    os._exit(code)  # the compute thread may be waiting for ranks that are gone


if __name__ == "__main__":
    main()
