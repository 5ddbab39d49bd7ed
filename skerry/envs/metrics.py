"""Figures that describe scored groups."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import get_args

from skerry.episodes import ENVIRONMENT, Ending, Episode, Group


def group_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Means over the episodes of one env."""
    values: defaultdict[str, list[float]] = defaultdict(list)
    for group in groups:
        for name, value in group.metrics:
            values[f"logged/{name}"].append(value)
        for episode in group.episodes:
            values["truncated"].append(episode.truncated)
            values["completion_length"].append(len(episode.sampled_ids))
            if episode.opening is not None:
                values["turns"].append(episode.turns)
                values["samples"].append(len(episode.samples))
                values["tool_calls"].append(sum(len(m.get("tool_calls", ())) for m in episode.messages))
                values["malformed_calls"].append(
                    sum(len(m.get("malformed_calls", ())) for m in episode.messages)
                )
                for ending in get_args(Ending):
                    values[f"endings/{ending}"].append(episode.ending == ending)
            if episode.agent and episode.reward is not None:
                values[f"agents/{episode.role}/reward"].append(episode.reward)
            values["reward"] += [episode.reward] if episode.reward is not None else []
            for name in {*episode.scores, *episode.errors, *[ENVIRONMENT] * (episode.opening is not None)}:
                score = episode.scores.get(name)
                values[f"rewards/{name}"] += [score] if score is not None else []
                values[f"errors/{name}"].append(name in episode.errors)
    finite = {name: list(filter(math.isfinite, numbers)) for name, numbers in values.items()}
    return {name: fmean(numbers) for name, numbers in sorted(finite.items()) if numbers}


def culprit(name: str) -> str:
    return "the environment" if name == ENVIRONMENT else f"reward {name!r}"


def first_error(episodes: Sequence[Episode]) -> str | None:
    return next((f"{culprit(name)} {text}" for e in episodes for name, text in e.errors.items()), None)


def why_unscored(episodes: Sequence[Episode]) -> str:
    names = sorted({name for episode in episodes for name in episode.scores})
    silent = f"reward {', '.join(map(repr, names))}" if names else "the environment"
    return first_error(episodes) or f"{silent} returned only None"
