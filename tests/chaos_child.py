"""Runs `skerry` commands under faults, each in a process forked from this one, which has done the imports.

`chaos_child.py FD` reads an order a line from that socket, and answers with an exit code and the output.
Faults come at a tick: a change that the command makes to a file, or a call to S3.
"""

import errno
import gc
import itertools
import json
import multiprocessing
import os
import resource
import select
import signal
import socket
import sys
import tempfile
import threading
import time
from contextlib import suppress
from importlib import import_module

from skerry.libraries import configure_libraries

configure_libraries()

HUNG_SECONDS = 90
_CHANGES = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def say(word, value):
    os.write(1, f"\nCHAOS {word} {json.dumps(value)}\n".encode())


def limit_files(size):
    """The kernel writes a file up to this size, refuses the rest, and sends SIGXFSZ."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


class Saboteur:
    def __init__(self, folder, faults):
        self.ticks, self._folder, self._waiting = itertools.count(), folder, list(faults)
        self._lock = threading.Lock()
        self._limiting = self._full = None  # the faults that are in force

    def install(self):
        from skerry.storage import s3

        call, fsync = s3.call, os.fsync
        s3.call = lambda *arguments, **keywords: self._tick(on_disk=False) or call(*arguments, **keywords)
        os.fsync = lambda descriptor: self._tick(on_disk=True) or fsync(descriptor)
        sys.addaudithook(self._audit)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, self._on_refused_write)
        if any(fault["kind"] == "partial write" and fault["dies"] for fault in self._waiting):
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)

    def _audit(self, event, arguments):
        if event not in _CHANGES or not str(path := arguments[0]).startswith(self._folder):
            return
        if event != "open" or arguments[2] & os.O_CREAT:
            self._tick(on_disk=True)
            if (full := self._full) and event in ("open", "os.mkdir") and not os.access(path, os.F_OK):
                self._fired(full)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    def _tick(self, on_disk):
        if threading.current_thread().name == "skerry-lease":  # whose pace is the clock's
            return
        with self._lock:
            now = next(self.ticks)
            due = [f for f in self._waiting if f["tick"] <= now and (on_disk or f["kind"] != "failed write")]
            if not due:
                return
            self._waiting.remove(fault := due[0])
        if fault["kind"] == "failed write":
            self._fired(fault)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        if fault["kind"] == "partial write":
            self._limiting = fault
            limit_files(fault["size"])
        elif fault["kind"] == "full disk":  # for the native code that no audit hook sees, files cannot grow
            self._limiting = self._full = fault
            limit_files(0)
            self._later(fault["seconds"], self._make_room)
        else:
            self._later(fault["seconds"], lambda: self._signal(fault))

    def _later(self, seconds, action):
        timer = threading.Timer(seconds, action)
        timer.daemon = True
        timer.start()

    def _signal(self, fault):
        self._fired(fault)
        os.kill(os.getpid(), signal.Signals[fault["kind"]])

    def _on_refused_write(self, *_):
        self._fired(self._limiting)
        if not self._full:
            self._make_room()

    def _make_room(self):
        self._full = None
        limit_files(resource.RLIM_INFINITY)

    def _fired(self, fault):
        say("fired", fault["kind"])


def shorten_waits():
    """Leases and back-offs. Prefect's client keeps its retries, which a busy server counts on."""
    from prefect.client import base
    from s3fs import S3FileSystem

    from skerry.flows import outages
    from skerry.storage import locks, s3
    from skerry.tasks import policies

    retried = policies.retried
    policies.retried = lambda *pauses: retried(*(pause / 100 for pause in pauses))
    locks.LEASE_SECONDS, s3._PAUSE_SECONDS, S3FileSystem.retries = 1.5, (0.01, 0.05), 1
    outages.DRAIN_SECONDS, base.clamped_poisson_interval = 1, lambda seconds, _: seconds / 40


def run_command(order, output):
    from skerry.cli.main import main

    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1, closefd=False) for number in (1, 2))
    os.chdir(order["project"])
    os.environ["TMPDIR"] = tempfile.tempdir = order["scratch"]
    saboteur = Saboteur(order["folder"], order["faults"])
    saboteur.install()
    sys.argv = ["skerry", *order["arguments"]]
    try:
        main()
    finally:
        if order["is_measured"]:
            say("ticks", next(saboteur.ticks))
            say("modules", list(sys.modules))


def serve(order):
    for name in order["imports"]:
        with suppress(Exception):  # not all that sys.modules lists can be imported
            import_module(name)
    gc.freeze()
    reading, writing = os.pipe()  # a file would be subject to the faults
    process = multiprocessing.get_context("fork").Process(target=run_command, args=[order, writing])
    process.start()
    os.close(writing)
    output, deadline = b"", time.monotonic() + HUNG_SECONDS
    with os.fdopen(reading, "rb", buffering=0) as pipe:
        while select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0]:
            if not (block := pipe.read(2**16)):
                break
            output += block
        else:
            process.kill()
            output += b"\nCHAOS hung true\n"
    process.join()
    return {"code": process.exitcode, "output": output.decode(errors="replace")}


if __name__ == "__main__":
    shorten_waits()
    import_module("skerry.flows.train")
    with socket.socket(fileno=int(sys.argv[1])) as connection, connection.makefile("rw") as orders:
        for line in iter(orders.readline, ""):
            print(json.dumps(serve(json.loads(line))), file=orders, flush=True)
