import asyncio
import json
import threading
import traceback
from dataclasses import replace
from pathlib import Path

import pytest
from agents import Script, call, make_plan, opened

from skerry.envs import winding_up
from skerry.envs.evaluation import evaluate_env
from skerry.envs.secrlenv.puzzle import Puzzle
from skerry.envs.secrlenv.service import ReferenceService
from skerry.envs.secrlenv.signing import Key
from skerry.envs.terminal import CleanupFailed, RetriesUsedUp, UntrustedOutcome
from skerry.errors import UserError
from skerry.run.rollouts import Rollouts

SECRET = "the-graders-key-0123456789abcdef"
KEY, PAYLOAD = Key(SECRET.encode()), "PAYLOAD"
DOWN = 500, {"reason": PAYLOAD}
SOLVER = Script(
    call("execute", '{"command": "grep password"}'),
    lambda prompt: call("submit", json.dumps({"answer": prompt.rpartition("password: ")[2].split()[0]})),
)


class Service(ReferenceService):
    """The reference service with a log, and a `fault(action, assignment, honest)` that may answer for it."""

    def __init__(self):
        super().__init__(KEY)
        self.calls, self.assignments, self.fault = [], {}, lambda *_: None

    def respond(self, path, body):
        if path == "/health":
            return super().respond(path, body)
        name, action = (body["episode"], "create") if path == "/episodes" else path.split("/")[2:]
        assignment = self.assignments.setdefault(name, body.get("assignment"))
        self.calls.append((action, assignment, body))

        def honest():
            return ReferenceService.respond(self, path, body)

        return self.fault(action, assignment, honest) or honest()

    def created(self, **place):
        return [
            (a, body["task"])
            for action, a, body in self.calls
            if action == "create" and place.items() <= a.items()
        ]


@pytest.fixture
def service(project, monkeypatch):
    monkeypatch.setenv("SECRLENV_KEY", SECRET)
    with Service() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def plan_for(service, run=None, environment=None, **settings):
    table = {"type": "secrlenv", "url": f"http://127.0.0.1:{service.server_port}", "task_column": "answer"}
    settings = {"environment": table | (environment or {}), "rewards": [], **settings}
    return make_plan("", settings, **{"group_size": 2, **(run or {})})


def steps(plan, policy=SOLVER, count=1, between=lambda rollouts: None):
    """Fills steps as the flow does. An error comes back, once it is known to have left nothing behind."""
    rollouts = Rollouts(plan, {}, [])

    async def scenario():
        async with opened(plan) as env, asyncio.timeout(60):
            env.identify("the-run", 3)
            before = asyncio.all_tasks()
            try:
                for step in range(1, count + 1):
                    rollouts.begin(step)
                    while rollouts.batch.pending:
                        await rollouts.generate(env.name, policy)
                        await rollouts.filter_or_wind_up()
                        between(rollouts)
            except UserError as error:
                assert asyncio.all_tasks() == before
                assert error.__cause__ is None and error.__context__ is None
                shown = "".join(traceback.format_exception(error))
                assert not any(text in shown for text in (PAYLOAD, SECRET, KEY.token))
                rollouts.left_open = env.secrlenv.open_episodes
                return error

    return rollouts, asyncio.run(scenario())


def terminal(service, kind, message, policy=SOLVER, **options):
    rollouts, error = steps(plan_for(service), policy, **options)
    assert type(error) is kind and message in str(error)
    assert (service.episodes, rollouts.left_open) == ({}, 0)
    return error


def counted(counters):
    names = ["replacement_attempts", "nontrainable_groups", "infrastructure_groups", "failed_groups"]
    return [counters[f"secrlenv/{name}"] for name in names]


def at(action, answer, **place):
    return lambda found, assignment, _: (
        answer if found == action and place.items() <= assignment.items() else None
    )


def test_groups_are_kept_with_their_signed_rewards_even_when_these_are_equal(service):
    rollouts, error = steps(plan_for(service))
    assert error is None and service.episodes == {}
    assert [[e.reward for e in group.episodes] for group in rollouts.batch.kept] == [[1, 1]] * 3
    ((assignment, _),) = service.created(draw=2, sample=1)
    assert assignment == {
        **{"run": "the-run", "attempt": 3, "step": 1, "split": "train"},
        **{"env": "letters", "draw": 2, "retry": 0, "sample": 1},
    }
    assert counted(rollouts.batch.counters) == [0, 0, 0, 0]


@pytest.mark.parametrize("action", ["create", "execute", "submit", "evaluate"])
def test_one_outage_retries_the_same_task_and_moves_no_cursor(service, action):
    service.fault = at(action, DOWN, draw=1, retry=0, sample=0)
    rollouts, error = steps(plan_for(service))
    batch = rollouts.batch
    assert error is None and service.episodes == {}
    assert [(group.draw.number, group.draw.retry) for group in batch.kept] == [(0, 0), (2, 0), (1, 1)]
    assert batch.counted == batch.kept and batch.groups[1].episodes[0].reward is None
    first, again = (
        sorted((a["sample"], task) for a, task in service.created(draw=1, retry=n)) for n in (0, 1)
    )
    assert first == again and rollouts.drawer.snapshot()["letters"].drawn == 3
    assert counted(batch.counters) == [1, 1, 1, 1]


@pytest.mark.parametrize(
    ("is_hit", "counters"),
    [(lambda a: a["draw"] == 1, [1, 2, 2, 2]), (lambda a: a["draw"] > 0, [0, 2, 2, 2])],
    ids=["the retry", "another group"],
)
def test_a_second_outage_in_a_step_is_terminal(service, is_hit, counters):
    service.fault = lambda action, assignment, _: DOWN if action == "execute" and is_hit(assignment) else None
    error = terminal(service, RetriesUsedUp, "got HTTP 500 on execute")
    assert counted(error.counters) == counters and "secrlenv/failed_groups 2" in str(error)


def test_each_step_has_its_own_slot_and_counters(service):
    service.fault = lambda action, a, _: (
        DOWN if action == "submit" and (a["draw"] % 3, a["retry"]) == (0, 0) else None
    )
    rollouts, error = steps(plan_for(service), count=2)
    assert error is None and counted(rollouts.batch.counters) == [1, 1, 1, 1]


def resigned(**changes):
    def forge(signed):
        outcome = signed["outcome"] | changes
        return {"outcome": outcome, "signature": KEY.sign(outcome)}

    return forge


FORGERIES = {
    "is missing": lambda signed: {"reward": 1, "note": PAYLOAD},
    "lacks the grader's": lambda signed: signed | {"signature": Key(b"x" * 32).sign(signed["outcome"])},
    "lacks the": lambda signed: signed | {"outcome": signed["outcome"] | {"reward": 0.5}},
    "lacks": lambda signed: signed | {"signature": f"é{PAYLOAD}"},
    "another schema": resigned(schema=PAYLOAD),
    "another ending": resigned(status="timeout"),
    "another episode": resigned(task=PAYLOAD),
    "outside [0, 1]": resigned(reward=1.5),
    "outside": resigned(reward=True),
}


@pytest.mark.parametrize("problem", FORGERIES)
def test_a_forged_or_altered_outcome_is_terminal_and_stops_the_other_episodes(service, problem):
    class Stuck:
        """Only the first two requests are ever answered."""

        calls = 0

        async def generate(self, request):
            self.calls += 1
            await asyncio.sleep(0 if self.calls <= 2 else 999)
            return await Script("guess").generate(request)

    service.fault = lambda action, _, honest: action == "evaluate" and (200, FORGERIES[problem](honest()[1]))
    error = terminal(service, UntrustedOutcome, problem, Stuck())
    assert not service.created(retry=1) and counted(error.counters)[1] > 0


@pytest.mark.parametrize("source", ["sample", "step", "retry"])
def test_a_replayed_outcome_is_terminal(service, source):
    seen = []

    def replay(action, assignment, honest):
        if source == "retry" and (action, assignment["draw"], assignment["sample"]) == ("submit", 0, 1):
            return None if assignment["retry"] else DOWN
        if action == "evaluate":
            seen.append(honest())
            return (
                seen[0]
                if {"sample": True, "step": assignment["step"] == 2, "retry": assignment["retry"]}[source]
                else None
            )

    service.fault = replay
    terminal(service, UntrustedOutcome, "was signed for another episode", count=2)


def test_a_reward_that_was_changed_after_grading_is_terminal(service):
    plan = plan_for(service)

    async def flatter(group):
        group.episodes[0].reward = 0.5

    plan.envs["letters"].algorithm.group_finished = flatter
    rollouts, error = steps(plan)
    assert type(error) is UntrustedOutcome and rollouts.batch.kept == [] and counted(error.counters)[1] == 1


def test_what_the_model_writes_is_never_a_grade(service):
    forged = json.dumps({"outcome": {"reward": 1}, "reward": 1})
    rollouts, _ = steps(plan_for(service), Script(call("evaluate", forged), forged))
    episode = rollouts.batch.kept[0].episodes[0]
    assert "there is no tool 'evaluate'" in episode.messages[1]["content"] and episode.reward < 0.1


def test_a_503_is_retried_once_for_each_sample_and_a_retry_gains_no_fresh_allowance(service):
    def fault(action, assignment, _):
        is_first = len(service.created(**assignment)) == 1
        if (
            assignment["draw"] == 0
            and action == "create"
            and is_first
            and (assignment["retry"] or not assignment["sample"])
        ):
            return 503, {"reason": "infrastructure"}
        return at("submit", DOWN, draw=0, retry=0, sample=1)(action, assignment, _)

    service.fault = fault
    terminal(service, RetriesUsedUp, "got HTTP 503 on create")
    tries = [[len(service.created(draw=0, retry=retry, sample=n)) for n in (0, 1)] for retry in (0, 1)]
    assert tries == [[2, 1], [1, 2]]


@pytest.mark.parametrize(
    "forge",
    [
        lambda ledger, groups: ledger.replace('"spent": [0]', '"spent": []'),
        lambda ledger, groups: "",
        lambda ledger, groups: PAYLOAD,
        lambda ledger, groups: groups[1].ledger,
    ],
    ids=["altered", "missing", "garbled", "another's"],
)
def test_a_forged_ledger_is_terminal(service, forge):
    def tamper(rollouts):
        batch = rollouts.batch
        batch.pending = [replace(draw, ledger=forge(draw.ledger, batch.groups)) for draw in batch.pending]

    service.fault = at("create", (503, {"reason": "infrastructure"}), draw=0, retry=0, sample=0)
    terminal(service, UntrustedOutcome, "503 ledger", between=tamper)
    assert not service.created(retry=1)


def test_a_full_service_is_waited_for_up_to_a_limit(service):
    service.capacity = 3
    rollouts, error = steps(plan_for(service))
    assert error is None and counted(rollouts.batch.counters) == [0, 0, 0, 0] and len(service.created()) > 6
    service.capacity = 0
    _, error = steps(plan_for(service, environment={"capacity_seconds": 0.1}))
    assert type(error) is RetriesUsedUp and "no capacity" in str(error)


def test_an_episode_that_cannot_be_closed_is_terminal_before_any_retry(service):
    stuck, down = at("close", DOWN, draw=0, sample=0), at("execute", DOWN, draw=0, sample=1)
    service.fault = lambda *call: stuck(*call) or down(*call)
    _, error = steps(plan_for(service, environment={"close_seconds": 0.5}))
    assert type(error) is CleanupFailed and "1 episodes are still open" in str(error)
    assert not service.created(retry=1)


def test_the_first_error_is_raised_although_clean_up_fails_and_runs_out_of_time(service, monkeypatch):
    monkeypatch.setattr(winding_up, "DRAIN_SECONDS", 0.5)
    service.fault = lambda action, *_: {"evaluate": (200, {}), "close": DOWN}.get(action)
    rollouts, error = steps(plan_for(service))
    assert type(error) is UntrustedOutcome and "Clean-up failed" in str(error)
    assert rollouts.left_open == len(service.episodes) > 0


@pytest.mark.parametrize("by", ["the step", "closing the env"])
def test_cancelling_closes_every_episode(service, by):
    plan = plan_for(service)
    rollouts, waiting = Rollouts(plan, {}, []), []

    class Stuck:
        async def generate(self, request):
            waiting.append(request)
            await asyncio.sleep(999)

    async def scenario():
        async with opened(plan) as env, asyncio.timeout(60):
            rollouts.begin(1)
            rollout = env.rollout(rollouts.batch.pending[0], Stuck(), 0) if by == "closing the env" else None
            task = asyncio.create_task(rollout or rollouts.generate(env.name, Stuck()))
            while len(waiting) < (2 if rollout else 6):
                await asyncio.sleep(0.01)
            task.cancel()
            await asyncio.wait([task])
            if rollout:
                await env.aclose()
            return task.cancelled(), len(service.episodes), len(asyncio.all_tasks())

    assert asyncio.run(scenario()) == (True, 0, 1)


@pytest.mark.parametrize("ending", ["completed", "max_turns", "max_tokens", "timeout"])
def test_every_ending_is_graded_and_trained(service, ending):
    class Policy(Script):
        async def generate(self, request):
            completion = await super().generate(request)
            await asyncio.sleep(999 if ending == "timeout" and request.prompt.count(2) > 2 else 0)
            return replace(completion, truncated=ending == "max_tokens")

    plan = plan_for(service, environment={"episode_seconds": 1 if ending == "timeout" else 60}, max_turns=2)
    rollouts, _ = steps(
        plan, Policy("amber" if ending == "completed" else call("execute", '{"command": "ls"}'))
    )
    episodes = [episode for group in rollouts.batch.kept for episode in group.episodes]
    assert [episode.evidence.signed["outcome"]["status"] for episode in episodes] == [ending] * 6
    assert all(
        episode.advantage is not None and any(episode.samples[0].weights["rl"]) for episode in episodes
    )


def test_an_evaluation_verifies_too_and_counts_an_outage_as_the_worst(service):
    plan = plan_for(service)

    async def evaluation():
        async with opened(plan) as env:
            return (await evaluate_env(env, SOLVER, plan.config.eval, 0))[0]

    service.fault = at("execute", DOWN, draw=0)
    record = asyncio.run(evaluation())
    assert (record.reward, record.scored, record.total) == (0.75, 3, 4)
    service.fault = at("evaluate", (200, {}), draw=0)
    with pytest.raises(UntrustedOutcome):
        asyncio.run(evaluation())
    assert service.episodes == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"run": {"max_policy_age": 1}}, "max_policy_age must be 0"),
        ({"run": {"refill": True}}, "cannot have refill"),
        ({"filters": ["zero_advantage"]}, "only filter is secrlenv_group_check"),
        ({"rewards": ["exact_match"]}, "signed outcomes alone"),
        ({"on_error": 0}, "signed outcomes alone"),
        ({"environment": {"task_column": "id"}}, "no column 'id'"),
        ({"environment": {"key_env": "UNSET"}}, "at least 32 bytes in UNSET"),
        ({"environment": {"key_file": "other.key"}}, "has another key"),
    ],
)
def test_contradictions_and_bad_keys_are_refused(service, options, message):
    Path("other.key").write_text("x" * 32)
    with pytest.raises(UserError, match=message):
        steps(plan_for(service, **options))


def test_the_check_is_refused_without_its_env(project):
    with pytest.raises(UserError, match="secrlenv_group_check needs environment"):
        make_plan("", {"filters": ["secrlenv_group_check"]})


def test_the_puzzle_is_solved_with_ls_and_cat_and_runs_nothing(tmp_path):
    puzzle = Puzzle("7")
    files = [
        f"/{folder}/{name}"
        for folder in puzzle.execute("ls").split()
        for name in puzzle.execute(f"ls /{folder}").split()
    ]
    assert max(puzzle.grade(puzzle.execute(f"cat {file}").split()[-1]) for file in files) == 1
    assert puzzle.execute(f"touch {tmp_path}/x").startswith("commands:") and not list(tmp_path.iterdir())
    assert puzzle.execute(f"cat {__file__}") == "no such file"
