"""Running a flow in this process, for the CLI and `skerry.train`."""

import asyncio
import ctypes
import json
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

from skerry.config.load import ConfigSource, Overrides, load_config
from skerry.errors import UserError, describe
from skerry.flows.embedded import Server, start_prefect
from skerry.home import home_folder
from skerry.libraries import IMPORTED_LATER, collector_paused, configure_libraries
from skerry.terminal import printed_warnings, without_credentials

T = TypeVar("T")


def launch_flow(name: str, config: ConfigSource, overrides: Overrides, *arguments: Any) -> Any:
    """Run one of the driver flows, and return its result."""
    run_name = load_config(config, overrides).name  # a slip in the config should not wait for a server

    def prepare() -> Callable[[], Any]:
        flow = getattr(import_module(f"skerry.flows.{name}"), name).with_options(flow_run_name=run_name)
        return partial(flow, _as_json(config), _as_json(overrides), *arguments)

    return launch(prepare)


def launch(prepare: Callable[[], Callable[[], T]]) -> T:
    """`prepare` does the imports, which take seconds, while the server starts."""
    configure_libraries()

    def run() -> T:
        with printed_warnings(), _terminate_by_exception(), _prefect_server() as wait_until_ready:
            with collector_paused():
                from skerry.flows.outages import despite_outage

                call = prepare()
            wait_until_ready()
            return despite_outage(call)

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _in_own_thread(run)
    return run()


def _as_json(value: Any) -> Any:
    """A flow's parameter as Prefect will store it."""
    return json.loads(
        json.dumps(value, default=lambda v: dict(v) if isinstance(v, Mapping) else os.fspath(v))
    )


@contextmanager
def _prefect_server() -> Iterator[Callable[[], None]]:
    """Use the active profile's server, or else an embedded one. Prefect's own output stays off the screen."""
    from prefect import settings

    server: Server | None = None

    def wait_until_ready() -> None:
        if server:
            with collector_paused():
                for module in IMPORTED_LATER:
                    if not server.answers(within_seconds=0.02):
                        import_module(module)
            server.wait_until_ready()
            return
        from prefect import get_client

        with get_client(sync_client=True) as client:
            require_answer(client)

    with ExitStack() as stack:
        if not settings.get_current_settings().api.url:
            server = stack.enter_context(closing(start_prefect()))
            stack.enter_context(_bypassing_proxies())
            embedded: Any = {
                settings.PREFECT_API_URL: f"{server.url}/api",
                settings.PREFECT_LOCAL_STORAGE_PATH: home_folder() / "cache",
            }
            stack.enter_context(settings.temporary_settings(embedded))
        with collector_paused():  # only now, so that the server starts meanwhile
            from skerry.flows.outages import stop_reporting
        for handler in logging.getLogger().handlers:
            handler.addFilter(_is_not_prefects)
            stack.callback(handler.removeFilter, _is_not_prefects)
        stack.callback(stop_reporting)
        yield wait_until_ready


def require_answer(client: Any) -> None:
    if error := client.api_healthcheck():
        url = without_credentials(str(client.api_url))
        raise UserError(f"the Prefect server at {url} does not answer ({describe(error)})")


def _is_not_prefects(record: logging.LogRecord) -> bool:
    return not (record.name.startswith("prefect") or f"{os.sep}prefect{os.sep}" in record.pathname)


@contextmanager
def _bypassing_proxies() -> Iterator[None]:
    """A proxy from the environment cannot reach our loopback, and Prefect's client would use it."""
    before = os.environ.get("no_proxy")
    os.environ["no_proxy"] = ",".join(filter(None, [before or os.environ.get("NO_PROXY"), "127.0.0.1"]))
    try:
        yield
    finally:
        del os.environ["no_proxy"]
        os.environ.update({} if before is None else {"no_proxy": before})


@contextmanager
def _terminate_by_exception() -> Iterator[None]:
    """Prefect passes SIGTERM on to the handler that it found, and the default one skips all clean-up."""

    def terminate(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    with ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, terminate))
        yield


def _in_own_thread(function: Callable[[], T]) -> T:
    """A notebook's thread already runs an event loop, and a run needs its own. Interrupts are passed on."""
    with ThreadPoolExecutor(1) as executor:
        thread_id = executor.submit(threading.get_ident).result()
        result = executor.submit(function)
        try:
            wait([result])
        except KeyboardInterrupt:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(thread_id), ctypes.py_object(KeyboardInterrupt)
            )
            raise
        return result.result()
