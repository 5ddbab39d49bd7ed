"""The reward that a grading service computes."""

import json
import os
from collections.abc import Sequence
from functools import cache
from typing import Any

from skerry.rewards.text import Completions

_NOT_COLUMNS = {"completion_ids", "trainer_state", "log_metric", "log_extra"}


def remote_grader(
    prompts: Sequence[Any],
    completions: Completions,
    url: str,
    api_key_env: str | None = None,
    request_seconds: float = 30,
    **columns: Any,
) -> list[float | None]:
    """POSTs the group as JSON and returns the answer's `scores`. The scorer waits out an outage."""
    key = os.environ.get(api_key_env or "", "").strip()
    if api_key_env and not (key and key.isascii() and key.isprintable()):
        raise ValueError(f"the grader's key comes from {api_key_env}, which is not set to one")
    body = {name: values for name, values in columns.items() if name not in _NOT_COLUMNS}
    reply = _client().post(
        url,
        content=json.dumps(body | {"prompts": prompts, "completions": completions}, default=str),
        headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {}),
        timeout=request_seconds,
    )
    answer = reply.raise_for_status().json()
    if not isinstance(answer, dict) or "scores" not in answer:
        raise ValueError('the grader\'s answer is not like {"scores": [...]}')
    return answer["scores"]


@cache
def _client() -> Any:
    import httpx  # here, to keep `import skerry` quick

    return httpx.Client(limits=httpx.Limits(keepalive_expiry=2))
