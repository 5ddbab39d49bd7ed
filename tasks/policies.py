"""What the stages' policies have in common."""

from typing import Any

from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from safetensors import SafetensorError

MINUTES, HOURS = 60, 3600


def _may_pass(_task: object, _task_run: object, state: State[Any]) -> bool:
    """Connections and storage come back. Bad input does not, and nor does time that has run out."""
    if isinstance(state.data, TimeoutError):
        return state.data.errno is not None  # a network disk's, not a time limit's
    return isinstance(state.data, OSError | SafetensorError)


def retried(*pauses: float) -> dict[str, Any]:
    return {"retries": len(pauses), "retry_delay_seconds": list(pauses), "retry_condition_fn": _may_pass}


# Spelt out, because a profile can switch persistence on, and a cached step would train nothing.
NEVER_CACHED: dict[str, Any] = {"cache_policy": NO_CACHE, "persist_result": False}
