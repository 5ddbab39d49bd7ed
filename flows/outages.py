"""Ending a flow in this process while the Prefect server is down.

Tasks run without the server. Only a flow run's start and end need it, and the store holds the result anyway.
"""

import logging
import signal
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeVar

import httpx
from prefect.events.worker import EventsWorker
from prefect.exceptions import TerminationSignal

from skerry.flows.orchestration import as_outage

logger = logging.getLogger(__name__)

T = TypeVar("T")

DRAIN_SECONDS = 15.0

_outcome: ContextVar[Future[Any]] = ContextVar("outcome")


class _OneWarning(logging.Filter):
    """Prefect prints each event that it fails to send, whole."""

    is_due = True

    def filter(self, record: logging.LogRecord) -> bool:
        if not str(record.msg).startswith("Service %r failed"):
            return True
        if self.is_due:
            self.is_due = False
            logger.warning("Prefect does not answer, and will lack some of this run's tasks.")
        return False


_lost_events = _OneWarning()


def remembered(work: Callable[[], T]) -> T:
    """Call a flow's body, and keep what comes of it for `despite_outage`."""
    outcome = _outcome.get(None)
    if outcome is None or outcome.done():
        return work()
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)
        raise
    return outcome.result()


def despite_outage(flow: Callable[[], T]) -> T:
    """Call a flow. Its own result or error counts, where Prefect would raise its failure to report that."""
    outcome: Future[T] = Future()
    token, _lost_events.is_due = _outcome.set(outcome), True
    logging.getLogger("prefect._internal.concurrency").addFilter(_lost_events)  # for good: they fail late too
    try:
        return flow()
    except Exception as error:
        cause = error if isinstance(error, httpx.HTTPError) else error.__cause__  # as in its version check
        if not isinstance(cause, httpx.HTTPError) or (outcome.done() and outcome.exception() is error):
            raise
        if not outcome.done():
            with as_outage():
                raise cause from None
    finally:
        _outcome.reset(token)
    logger.warning("Prefect does not answer, so it has not been told that this flow run has ended.")
    if isinstance(outcome.exception(), TerminationSignal):
        raise SystemExit(128 + signal.SIGTERM)
    return outcome.result()


def stop_reporting() -> None:
    """Send Prefect the events and logs that wait, or give up on them.

    At exit it would try each of them for up to a minute, and it has no public way to drop them.
    """
    workers: Any = EventsWorker  # whose instances include the one for logs
    senders = [worker._task for worker in list(workers._instances.values())]
    workers.drain_all(timeout=DRAIN_SECONDS)
    for sender in senders:
        if sender and not sender.done():
            sender.get_loop().call_soon_threadsafe(sender.cancel)
