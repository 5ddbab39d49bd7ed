"""A run of islands as `skerry status` reports it."""

from statistics import fmean

from pydantic import BaseModel

from skerry.hashing import digest
from skerry.records import StepRecord, Subscriptable
from skerry.storage.location import in_threads
from skerry.store.islands_store import IslandsStore
from skerry.store.rounds import GlobalEval, Member, Round
from skerry.store.run_store import State


class RoundSummary(BaseModel):
    round: int
    fragment: int | None
    steps: dict[str, int]  # of each island that pushed, as are the next three
    pushed_bytes: dict[str, int]
    waits: dict[str, float]
    rewards: dict[str, dict[int, float]]  # by step, since its last push
    too_stale: list[str]
    broadcast_bytes: int
    merge_seconds: float


class IslandSummary(BaseModel):
    name: str
    state: State | None  # None until it has joined
    step: int  # of its last merged push
    steps: list[StepRecord]


class IslandsStatus(Subscriptable):
    run: str
    id: str
    state: State
    error: str | None
    mode: str
    spec_sha256: str
    step: int  # the furthest island's
    round: int | None
    model_uri: str | None
    weights_sha256: str | None  # of the global weights
    steps: list[StepRecord]  # over all islands
    evals: list[GlobalEval]
    islands: list[IslandSummary]
    rounds: list[RoundSummary]
    rejected: dict[str, str]  # pushes, with the reason


def summarize(round: Round) -> RoundSummary:
    return RoundSummary(
        round=round.number,
        fragment=round.fragment,
        steps={push.member: push.step for push in round.pushes},
        pushed_bytes={push.member: sum(entry.size for entry in push.files.values()) for push in round.pushes},
        waits=round.waits,
        rewards={p.member: {s.step: s.reward for s in p.steps if s.reward is not None} for p in round.pushes},
        too_stale=[
            p.member for p, share in zip(round.pushes, round.shares, strict=True) if p.tokens and not share
        ],
        broadcast_bytes=sum(entry.size for entry in round.broadcasts.values()),
        merge_seconds=round.merge_seconds,
    )


def global_evals(store: IslandsStore) -> list[GlobalEval]:
    members = in_threads(store.member, store.member_names())
    return sorted((record for m in members if m for record in m.evals), key=lambda record: record.round)


def read_islands_status(store: IslandsStore) -> IslandsStatus:
    info, is_running, syncer = store.require_info(), store.lock.has_holder(), store.syncer()
    numbers, live = store.round_numbers(), store.live_members()
    names = list(dict.fromkeys([*(syncer.roster if syncer else ()), *store.member_names()]))
    by_island: dict[str, dict[int, StepRecord]] = {name: {} for name in names}

    def read(number: int) -> tuple[RoundSummary, dict[str, list[StepRecord]]]:
        """Without its checksums, which are most of a record."""
        round = store.round(number)
        return summarize(round), {push.member: push.steps for push in round.pushes}

    rounds = in_threads(read, numbers[1:])
    for name, reported in (item for _, steps in rounds for item in steps.items()):
        by_island.setdefault(name, {}).update({record.step: record for record in reported})
    by_step: dict[int, list[StepRecord]] = {}
    for record in (record for records in by_island.values() for record in records.values()):
        by_step.setdefault(record.step, []).append(record)
    newest = store.round(numbers[-1]) if numbers else None
    islands = [
        IslandSummary(
            name=name,
            state=_state(store.member(name), name in live),
            step=max(newest.settled.get(name, [0])) if newest else 0,
            steps=[records[step] for step in sorted(records)],
        )
        for name, records in by_island.items()
    ]
    state = syncer.state if syncer else "running"
    return IslandsStatus(
        run=str(store.root),
        id=info.id,
        state="stopped" if state == "running" and not is_running else state,
        error=syncer.error if syncer else None,
        mode=info.contracts.session.mode,
        spec_sha256=info.contracts.spec.sha256,
        step=max((island.step for island in islands), default=0),
        round=newest.number if newest else None,
        model_uri=store.model_uri(newest.number) if newest else None,
        weights_sha256=digest("weights", [e.sha256 for _, e in sorted(newest.weights.items())])
        if newest
        else None,
        steps=[_together(by_step[step]) for step in sorted(by_step)],
        evals=global_evals(store),
        islands=islands,
        rounds=[summary for summary, _ in rounds],
        rejected={id: store.rejection(id) for id in store.rejected()},
    )


def _state(member: Member | None, is_live: bool) -> State | None:
    if is_live or member is None:
        return "running" if is_live else None
    return "stopped" if member.state == "running" else member.state


def _together(records: list[StepRecord]) -> StepRecord:
    rewards = [record.reward for record in records if record.reward is not None]
    return StepRecord(
        step=records[0].step,
        reward=fmean(rewards) if rewards else None,
        seconds=max(record.seconds for record in records),
        completion_tokens=sum(record.completion_tokens for record in records),
        mismatch_kl=max((r.mismatch_kl for r in records if r.mismatch_kl is not None), default=None),
        policy_version=max(record.policy_version for record in records),
        metrics={"islands": len(records)},
    )
