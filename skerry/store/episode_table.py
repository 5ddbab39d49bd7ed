"""Episodes as the rows of a Parquet file."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from skerry.episodes import Episode, Group

_NUMBERS, _TEXTS = pa.map_(pa.string(), pa.float64()), pa.map_(pa.string(), pa.string())
_SAMPLE = pa.struct(
    {
        "prompt_ids": pa.list_(pa.int32()),
        "completion_ids": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
        "sampled": pa.list_(pa.bool_()),  # null where all of the completion is
    }
)
EPISODES = pa.schema(
    {
        "step": pa.int64(),
        "env": pa.string(),
        "draw": pa.int64(),
        "retry": pa.int64(),
        "place": pa.string(),
        "prompt": pa.string(),
        "completion": pa.string(),
        "truncated": pa.bool_(),
        "reward": pa.float64(),
        "advantage": pa.float64(),
        "rejected_by": pa.string(),
        "scores": _NUMBERS,
        "errors": _TEXTS,
        "extras": _TEXTS,
        "samples": pa.list_(_SAMPLE),
        "index": pa.int64(),
        # These are null for a single turn.
        "agent": pa.string(),
        "turns": pa.int64(),
        "ending": pa.string(),
        "messages": pa.string(),  # the whole conversation, as JSON
    }
)


def episode_rows(step: int, groups: Sequence[Group]) -> list[dict[str, Any]]:
    return [
        {
            "step": step,
            "env": group.draw.env,
            "draw": group.draw.number,
            "retry": group.draw.retry,
            "place": group.task.place,
            "prompt": p
            if isinstance(p := group.task.prompt, str)
            else json.dumps(p, ensure_ascii=False, default=str),
            "completion": episode.text,
            "truncated": episode.truncated,
            "reward": episode.reward,
            "advantage": episode.advantage,
            "rejected_by": group.rejected_by,
            "scores": episode.scores,
            "errors": episode.errors,
            "extras": episode.extras,
            "samples": [
                {
                    "prompt_ids": s.prompt,
                    "completion_ids": s.completion,
                    "logprobs": s.sampler_logprobs,
                    "sampled": s.origins and s.sampled,
                }
                for s in episode.samples
            ],
            "index": episode.index,
        }
        | _conversation(episode)
        for group in groups
        for episode in group.episodes
    ]


def _conversation(episode: Episode) -> dict[str, Any]:
    if episode.opening is None:
        return {}
    messages = json.dumps([*episode.opening, *episode.messages], ensure_ascii=False, default=str)
    return {
        "agent": episode.agent or None,
        "turns": episode.turns,
        "ending": episode.ending,
        "messages": messages,
    }
