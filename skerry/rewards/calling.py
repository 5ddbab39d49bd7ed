"""Calling one reward function and checking what it returns. This is the part that runs in a worker."""

import inspect
import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

from skerry import rewards
from skerry.errors import UserError
from skerry.user_code import describe_with_line, import_object, source_file

# As (package, class), so that none of them has to be imported.
_OUTAGES = {
    *[("builtins", "ConnectionError"), ("socket", "gaierror"), ("aiohttp", "ClientConnectionError")],
    *[("requests", "ConnectionError"), ("requests", "Timeout")],
    *[("httpx", "NetworkError"), ("httpx", "RemoteProtocolError"), ("httpx", "TimeoutException")],
    *[("openai", "APIConnectionError"), ("anthropic", "APIConnectionError")],
}


@dataclass
class Signature:
    named: list[str]
    required: list[str]
    takes_any: bool


@dataclass
class Reply:
    """Scores, or exactly one of the three ways to fail."""

    scores: list[float | None] = field(default_factory=list)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[str]] = field(default_factory=dict)
    sample_errors: dict[int, str] = field(default_factory=dict)  # where the culprits are known
    error: str | None = None  # it raised, hung or crashed, perhaps on one sample only
    outage: str | None = None  # a service that it calls is down
    misuse: str | None = None  # it broke the contract


class RewardFunction:
    def __init__(self, reference: str) -> None:
        if ":" not in reference and reference not in rewards.__all__:
            raise UserError(
                f"{reference!r} is not a built-in reward ({', '.join(rewards.__all__)}, llm_judge); "
                "name your own as 'file.py:function'"
            )
        self._function = import_object(reference) if ":" in reference else getattr(rewards, reference)
        self._file = source_file(reference)
        if not callable(self._function):
            raise UserError(f"the reward {reference} is not a function")
        parameters = inspect.signature(self._function).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self.signature = Signature(
            named=[p.name for p in named],
            required=[p.name for p in named if p.default is p.empty],
            takes_any=any(p.kind is p.VAR_KEYWORD for p in parameters),
        )

    def start(self, keywords: dict[str, Any], reply: Reply) -> Any:
        """The function's result, which is an awaitable if it is async."""

        def log_metric(name: str, value: float) -> None:
            reply.metrics.append((str(name), float(value)))

        def log_extra(column: str, values: Iterable[Any]) -> None:
            reply.extras[str(column)] = [str(value) for value in values]

        loggers = {"log_metric": log_metric, "log_extra": log_extra}
        accepted = {k: v for k, v in loggers.items() if self.signature.takes_any or k in self.signature.named}
        return self._function(**keywords, **accepted)

    def failure(self, error: BaseException) -> Reply:
        text = describe_with_line(error, self._file)
        return Reply(outage=text) if _is_outage(error) else Reply(error=f"raised {text}")


def with_scores(reply: Reply, result: Any, count: int) -> Reply:
    result = _plain(result)
    if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | Set):
        return Reply(misuse=f"returned {repr(result)[:60]}, not a list with a score for each completion")
    values = [_plain(value) for value in result]
    if len(values) != count:
        return Reply(misuse=f"returned {len(values)} scores for {count} completions")
    for value in values:
        if value is not None and (not isinstance(value, Number) or isinstance(value, complex)):
            return Reply(misuse=f"returned {repr(value)[:60]}, which is not a number or None")
        score = math.nan if value is None else float(value)  # type: ignore[arg-type]
        if math.isinf(score):
            return Reply(misuse="returned infinity")
        reply.scores.append(None if math.isnan(score) else score)
    return reply


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_outage(error: BaseException) -> bool:
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__}
    if _OUTAGES & kinds and not isinstance(error, BrokenPipeError):
        return True
    for holder in (error, getattr(error, "response", None)):
        status = getattr(holder, "status_code", None) or getattr(holder, "status", None)
        if isinstance(status, int):
            return status == 429 or 500 <= status < 600
    cause = error.__cause__ or getattr(error, "reason", None)
    return isinstance(cause, BaseException) and cause is not error and _is_outage(cause)
