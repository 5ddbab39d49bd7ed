"""Joining a trainer's ranks, and keeping them on the same calls."""

import json
import os
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from skerry.trainer.sharded import Sharded


class Ranks:
    """Rank 0 takes the driver's calls and repeats them to the others."""

    def __init__(
        self,
        rank: int,
        size: int,
        device: torch.device,
        own_address: str,
        meeting: socket.socket | tuple[str, int],
    ) -> None:
        """Rank 0 brings a listener, and the others its address. torch's would take every interface."""
        interfaces = psutil.net_if_addrs().items()
        for name in [name for name, entries in interfaces if any(e.address == own_address for e in entries)]:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
        leads = isinstance(meeting, socket.socket)
        host, port = meeting.getsockname()[:2] if isinstance(meeting, socket.socket) else meeting
        listener = meeting.detach() if isinstance(meeting, socket.socket) else None
        # Nodes wait for their GPUs and ranks for rollouts; the driver sets the limits.
        patience = timedelta(days=7)
        store = dist.TCPStore(host, port, size, leads, patience, master_listen_fd=listener, use_libuv=False)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(hours=3))
        self._calls = dist.new_group(backend="gloo", timeout=patience)
        self.layout = Sharded(device)

    def announce(self, call: str) -> None:
        content = torch.frombuffer(bytearray(call.encode()), dtype=torch.uint8)
        dist.broadcast(torch.tensor(len(content)), 0, self._calls)
        dist.broadcast(content, 0, self._calls)

    def listen(self) -> Any:
        dist.broadcast(length := torch.tensor(0), 0, self._calls)
        dist.broadcast(content := torch.empty(int(length), dtype=torch.uint8), 0, self._calls)
        return json.loads(content.numpy().tobytes())
