"""Pickled messages between the driver and a process of its own that runs a user's code."""

import asyncio
import os
import pickle
import socket
from typing import Any

from skerry.processes import Child, python_command

_HEADER_BYTES = 8

IMPORT_SECONDS = 600


def start_worker(module: str) -> tuple[Child, socket.socket]:
    """A process that gets the number of its end of the socket as its argument."""
    ours, theirs = socket.socketpair()
    with theirs:
        # What a user's code prints goes to stderr, so that `--json` output stays JSON.
        child = Child(
            python_command(module, theirs.fileno()),
            pass_fds=[theirs.fileno()],
            stdout=2,
            env=os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONHASHSEED": "0"},
        )
    return child, ours


class DriverEnd:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setblocking(False)
        self._received = bytearray()

    async def ask(self, message: Any) -> Any:
        await asyncio.get_running_loop().sock_sendall(self.socket, _frame(message))
        return await self.receive()

    async def receive(self) -> Any:
        """One that is cancelled keeps what it has read for the next."""
        received = self._received
        while len(received) < (end := _HEADER_BYTES + int.from_bytes(received[:_HEADER_BYTES])):
            if not (part := await asyncio.get_running_loop().sock_recv(self.socket, 2**20)):
                raise ConnectionResetError
            received += part
        body, self._received = received[_HEADER_BYTES:end], received[end:]
        return pickle.loads(body)


class WorkerEnd:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, message: Any) -> None:
        self.socket.sendall(_frame(message))

    def receive(self) -> Any:
        """Raises EOFError once the driver has hung up."""
        return pickle.loads(self._read(int.from_bytes(self._read(_HEADER_BYTES))))

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            if not (part := self.socket.recv(min(size - len(data), 2**20))):
                raise EOFError
            data += part
        return data


def _frame(message: Any) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(_HEADER_BYTES) + body
