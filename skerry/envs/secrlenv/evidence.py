"""What a group must show before it is trained: signed outcomes, closed episodes and a ledger of its 503s."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from skerry.envs.secrlenv.signing import GRADED, OUTCOME_SCHEMA, Key
from skerry.envs.terminal import CleanupFailed, UntrustedOutcome
from skerry.episodes import Group

_OUTCOME_FIELDS = {"schema", "status", "reward", "episode", "task", "assignment"}


@dataclass
class Evidence:
    """What the client itself knows of an episode, beside what the service said."""

    key: Key
    episode: str
    task: str
    assignment: dict[str, Any]
    status: str = "failed"  # as the client saw it end
    signed: Any = field(default=None, repr=False)  # the service's answer to `evaluate`
    is_closed: bool = False
    met_outage: bool = False

    def reward(self) -> float:
        """Raises unless the grader has signed it for this very episode."""
        if problem := self._problem():
            raise self.untrusted(problem)
        return float(self.signed["outcome"]["reward"])

    def untrusted(self, problem: str) -> UntrustedOutcome:
        return UntrustedOutcome(f"secrlenv: the outcome of {self} {problem}, so it cannot be trusted")

    def __str__(self) -> str:
        return "sample {sample} of draw {draw} in env {env!r}".format(**self.assignment)

    def _problem(self) -> str | None:
        outcome = self.signed.get("outcome") if isinstance(self.signed, dict) else None
        if not isinstance(outcome, dict):
            return "is missing"
        if not self.key.has_signed(outcome, self.signed.get("signature")):
            return "lacks the grader's signature"
        if outcome.keys() != _OUTCOME_FIELDS or outcome["schema"] != OUTCOME_SCHEMA:
            return "has another schema"
        if any(outcome[name] != getattr(self, name) for name in ("episode", "task", "assignment")):
            return "was signed for another episode"
        if outcome["status"] != self.status or self.status not in GRADED:
            return "was signed for another ending"
        if type(outcome["reward"]) not in (int, float) or not 0 <= outcome["reward"] <= 1:
            return "has a reward outside [0, 1]"
        return None


def secrlenv_group_check(group: Group) -> Literal["keep", "retry"]:
    """A group with equal rewards is kept too: leaving it out would depend on the outcomes."""
    for episode in group.episodes:
        evidence = episode.evidence
        if not isinstance(evidence, Evidence):
            raise UntrustedOutcome(f"secrlenv: an episode in env {group.draw.env!r} has no outcome")
        place = {
            "env": group.draw.env,
            "draw": group.draw.number,
            "retry": group.draw.retry,
            "sample": episode.index,
        }
        if not place.items() <= evidence.assignment.items():
            raise evidence.untrusted("belongs to another sample")
        if episode.reward != (None if evidence.status == "failed" else evidence.reward()):
            raise evidence.untrusted("is not the reward that the episode now has")
    for episode in group.episodes:
        if not episode.evidence.is_closed:
            raise CleanupFailed(f"secrlenv: {episode.evidence} could not be closed")
    return "retry" if any(episode.evidence.status == "failed" for episode in group.episodes) else "keep"


def seal_ledger(key: Key, group: dict[str, Any], spent: Collection[int]) -> str:
    """The samples that have had their second create, for the retry of `group` and no other."""
    ledger = {"group": group | {"retry": group["retry"] + 1}, "spent": sorted(spent)}
    return json.dumps({"ledger": ledger, "signature": key.sign(ledger)})


def open_ledger(key: Key, group: dict[str, Any], sealed: str) -> set[int]:
    if not (group["retry"] or sealed):
        return set()
    with suppress(ValueError, LookupError, TypeError):
        found = json.loads(sealed)
        if key.has_signed(found["ledger"], found["signature"]) and found["ledger"]["group"] == group:
            return set(found["ledger"]["spent"])
    raise UntrustedOutcome(
        f"secrlenv: the 503 ledger of draw {group['draw']} in env {group['env']!r} is missing, altered or "
        "another's, so it cannot be trusted"
    )
