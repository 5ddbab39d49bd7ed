"""Figures that describe scored groups."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from skerry.episodes import Episode, Group


def group_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Means over the episodes of one env."""
    values: defaultdict[str, list[float]] = defaultdict(list)
    for group in groups:
        for name, value in group.metrics:
            values[f"logged/{name}"].append(value)
        for episode in group.episodes:
            values["truncated"].append(episode.truncated)
            values["completion_length"].append(sum(len(sample.completion) for sample in episode.samples))
            values["reward"] += [episode.reward] if episode.reward is not None else []
            for name in episode.scores | episode.errors:
                score = episode.scores.get(name)
                values[f"rewards/{name}"] += [score] if score is not None else []
                values[f"errors/{name}"].append(name in episode.errors)
    finite = {name: list(filter(math.isfinite, numbers)) for name, numbers in values.items()}
    return {name: fmean(numbers) for name, numbers in sorted(finite.items()) if numbers}


def first_error(episodes: Sequence[Episode]) -> str | None:
    return next((f"reward {name!r} {text}" for e in episodes for name, text in e.errors.items()), None)


def why_unscored(episodes: Sequence[Episode]) -> str:
    names = sorted({name for episode in episodes for name in episode.scores})
    return first_error(episodes) or f"reward {', '.join(map(repr, names))} returned only None"
