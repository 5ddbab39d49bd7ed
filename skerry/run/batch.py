"""Filling one step's batch: the one bounded loop behind skipping, refilling and retrying groups."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pydantic import BaseModel

from skerry.config.schema import Config
from skerry.envs.filters import Filter, Verdict
from skerry.episodes import Draw, Group, Sample
from skerry.errors import UserError


class Cursor(BaseModel):
    drawn: int = 0  # the next draw's number
    credit: float = 0.0  # how far the env is behind its share of the groups


class Batch:
    """Moves its own copy of the cursors, so a step that never trains loses no task."""

    def __init__(
        self, config: Config, cursors: Mapping[str, Cursor], filters: Mapping[str, Sequence[Filter]]
    ):
        self.cursors = {env.name: cursors.get(env.name, Cursor()).model_copy() for env in config.envs}
        self.groups: list[Group] = []  # all that were sampled
        self.kept: list[Group] = []
        self._skipped: list[Group] = []
        self._config = config
        self._filters = filters
        self._refills = 3 * config.groups_per_step if config.refill_slots is None else config.refill_slots
        self._retries = config.retry_slots
        self.pending = [self._draw(self._next_env()) for _ in range(config.groups_per_step)]

    @property
    def trained_samples(self) -> list[Sample]:
        return [sample for group in self.kept for sample in group.samples]

    @property
    def counted_samples(self) -> list[Sample]:
        """A skipped group stays in the loss's denominator, so that skipping it changes no gradient."""
        return [sample for group in self.kept + self._skipped for sample in group.samples]

    def admit(self, groups: Mapping[Draw, Group]) -> None:
        """Judge the group of each pending draw. What has to be sampled next becomes `pending`."""
        draws, self.pending = self.pending, []
        for draw in draws:
            self.groups.append(group := groups[draw])
            verdict = self._judge(group)
            if verdict == "keep":
                self.kept.append(group)
            elif verdict == "retry":
                if not self._retries:
                    raise UserError(
                        f"filter {group.rejected_by!r} asked for more retries in one step than "
                        f"retry_slots = {self._config.retry_slots}"
                    )
                self._retries -= 1
                self.pending.append(replace(draw, retry=draw.retry + 1))
            elif (verdict == "replace" or self._config.refill) and self._refills:
                self._refills -= 1
                self.pending.append(self._draw(draw.env))
            else:
                self._skipped.append(group)

    def _judge(self, group: Group) -> Verdict:
        for check in self._filters[group.draw.env]:
            if (verdict := check(group)) != "keep":
                group.rejected_by = check.name
                return verdict
        return "keep"

    def _next_env(self) -> str:
        """Smooth weighted round-robin: every stretch of draws follows the ratios closely."""
        total = sum(env.ratio for env in self._config.envs)
        for env in self._config.envs:
            self.cursors[env.name].credit += env.ratio / total
        name = max(self.cursors, key=lambda name: self.cursors[name].credit)
        self.cursors[name].credit -= 1
        return name

    def _draw(self, env: str) -> Draw:
        self.cursors[env].drawn += 1
        return Draw(env, self.cursors[env].drawn - 1)
