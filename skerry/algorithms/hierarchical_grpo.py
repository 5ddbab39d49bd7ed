"""GRPO at two levels: a solver against the others on the same problem, a proposer against the group's."""

from dataclasses import dataclass
from statistics import fmean

from skerry.algorithms.base import Algorithm, above
from skerry.episodes import Episode, Group
from skerry.errors import UserError


@dataclass
class HierarchicalGrpo(Algorithm):
    proposer: str = "proposer"
    solver: str = "solver"

    async def group_finished(self, group: Group) -> None:
        peers: dict[int | None, list[tuple[Episode, float]]] = {}
        for episode, reward in group.scored:
            if not episode.turns:  # it failed before any agent spoke
                continue
            if episode.role not in (self.proposer, self.solver):
                raise UserError(
                    f"hierarchical_grpo needs agents named {self.proposer!r} and like '{self.solver}/0', but "
                    f"env {group.draw.env!r} has {repr(episode.agent) if episode.agent else 'a single agent'}"
                )
            problem = episode.index if episode.role == self.solver else None
            peers.setdefault(problem, []).append((episode, reward))
        for scored in peers.values():
            mean = fmean(reward for _, reward in scored)
            for episode, reward in scored:
                episode.credit(above(reward, mean))
