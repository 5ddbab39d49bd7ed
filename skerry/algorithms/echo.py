"""ECHO: GRPO on the model's turns, and cross-entropy on the replies, which teaches what actions do."""

from dataclasses import dataclass, field

from skerry.algorithms.grpo import Grpo
from skerry.episodes import Group


@dataclass
class Echo(Grpo):
    weights: dict[str, float] = field(default_factory=dict)  # by the role of a reply

    async def group_finished(self, group: Group) -> None:
        await super().group_finished(group)
        for episode, _ in group.scored:
            for sample in episode.samples:
                if any(weights := [self.weights.get(origin, 0.0) for origin in sample.origins or ()]):
                    sample.weights["ce"] = weights
