"""Filling one step's batch: the one bounded loop behind skipping, refilling and retrying groups."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from skerry.config.schema import Config
from skerry.envs.filters import Filter, Verdict
from skerry.envs.metrics import first_error
from skerry.envs.terminal import RetriesUsedUp
from skerry.episodes import Draw, Group
from skerry.run.draws import Drawer


class Batch:
    def __init__(
        self, config: Config, draws: list[Draw], drawer: Drawer, filters: Mapping[str, Sequence[Filter]]
    ) -> None:
        self.pending = draws
        self.groups: list[Group] = []  # all that were sampled
        self.kept: list[Group] = []
        # A skipped group stays in the loss's denominator, so that skipping it changes no gradient.
        self.counted: list[Group] = []
        self.counters: dict[str, float] = {}
        self._config, self._drawer, self._filters = config, drawer, filters
        self._refills = 3 * config.groups_per_step if config.refill_slots is None else config.refill_slots
        self._retries = config.retry_slots

    def admit(self, groups: Mapping[Draw, Group]) -> None:
        """Judge the group of each pending draw. What has to be sampled next becomes `pending`."""
        draws, self.pending = self.pending, []
        for draw in draws:
            self.groups.append(group := groups[draw])
            verdict = self._judge(group)
            if verdict == "keep":
                self.kept.append(group)
                self.counted.append(group)
            elif verdict == "retry":
                if not self._retries:
                    raise RetriesUsedUp(
                        f"filter {group.rejected_by!r} asked for more retries in one step than "
                        f"retry_slots = {self._config.retry_slots}"
                        + (
                            f"; in the last, {error}"
                            if group.ledger and (error := first_error(group.episodes))
                            else ""
                        )
                    )
                self._retries -= 1
                self.pending.append(replace(draw, retry=draw.retry + 1, ledger=group.ledger))
            elif (verdict == "replace" or self._config.refill) and self._refills:
                self._refills -= 1
                self.pending.append(self._drawer.draw(draw.env))
            else:
                self.counted.append(group)

    def _judge(self, group: Group) -> Verdict:
        for check in self._filters[group.draw.env]:
            if (verdict := check(group)) != "keep":
                group.rejected_by = check.name
                return verdict
        return "keep"
