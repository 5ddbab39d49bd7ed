"""Users' reward functions, in real worker processes."""

import asyncio
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from textwrap import dedent

import psutil
import pytest
from tiny import use_reward, wait_for

from skerry.config.load import load_config
from skerry.data.tasks import load_tasks
from skerry.episodes import Draw, Episode, Group, Sample
from skerry.errors import UserError
from skerry.rewards.keywords import Context
from skerry.rewards.scorer import Scorer


def score(source, texts=("a", "bb", "ccc"), overrides=(), between=None, groups=1, **reward):
    use_reward(dedent(source))
    config = load_config(
        "config.toml", [*overrides, *(f"envs.0.rewards.0.{k}={v}" for k, v in reward.items())]
    )
    (env,) = config.envs
    tasks = load_tasks(env.data, env, "train")
    scorer = Scorer(env.rewards, config.reward_workers)

    async def one():
        episodes = [Episode([Sample((0,), [5, 1], [], 1.0)], text, False) for text in texts]
        group = Group(Draw(env.name, 0, 0), tasks.tasks[0], episodes)
        await scorer.score("train", Context(group.task, "rendered", 3, 10), group)
        return group

    async def scenario():
        try:
            await scorer.start({"train": tasks}, None)
            if between:
                between(await one())
            return (await asyncio.gather(*(one() for _ in range(groups))))[0]
        finally:
            scorer.close()

    return asyncio.run(scenario())


def rewards(group):
    return [episode.reward for episode in group.episodes]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_trl_reward_gets_trls_keywords(project, workers):
    Path("train.jsonl").write_text('{"prompt": "p", "Ground Truth": "007"}')
    source = """
        async def letters(prompts, completions, GROUND_TRUTH, log_metric, log_extra, **kwargs):
            assert (prompts, completions, GROUND_TRUTH) == (["p"] * 3, ["a", "bb", "ccc"], ["007"] * 3)
            assert kwargs["completion_ids"] == [[5, 1]] * 3
            assert kwargs["Ground Truth"] == kwargs["ground_truth"] == GROUND_TRUTH
            assert vars(kwargs["trainer_state"]) == {"global_step": 3, "max_steps": 10}
            log_metric("pass@1", 0.5)
            log_extra("upper", [c.upper() for c in completions])
            return [1, None, float("nan")]
    """
    group = score(source, overrides=[f"reward_workers={workers}"])
    assert [episode.errors for episode in group.episodes] == [{}] * 3
    assert rewards(group) == [1, None, None]
    assert (group.metrics, group.episodes[1].extras) == ([("pass@1", 0.5)], {"upper": "BB"})


def test_chat_prompts_get_chat_completions(project):
    Path("train.jsonl").write_text('{"prompt": [{"role": "user", "content": "p"}]}')
    assert rewards(score("letters = lambda completions: [len(c[0]['content']) for c in completions]")) == [
        1,
        2,
        3,
    ]


def test_rewards_add_up_by_weight_and_none_adds_nothing(project):
    listed = """[{function = 'rewards.py:a', weight = 2}, 'rewards.py:b',
        {function = 'format_regex', args = {pattern = 'c+'}}]"""
    source = """
        import numpy
        a = lambda completions: numpy.array([1, 2, 3], dtype="float32")
        b = lambda completions: [None, numpy.True_, 0.5]
    """
    group = score(source, overrides=[f"envs.0.rewards={listed}"])
    assert rewards(group) == [2, 5, 7.5]
    assert group.episodes[2].scores == {"a": 3, "b": 0.5, "format_regex": 1}


def test_a_reward_may_import_neighbours_set_alarms_and_run_its_own_loop(project):
    Path("helper.py").write_text("BONUS = 10")
    source = """
        import asyncio, signal, helper
        def letters(completions):
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.alarm(0)
            return asyncio.run(asyncio.sleep(0, [helper.BONUS] * len(completions)))
    """
    assert rewards(score(source)) == [10] * 3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise KeyError('boom')", "raised KeyError: 'boom' (rewards.py line 5)"),
        ("raise type('TimeoutException', (Exception,), {})", "raised TimeoutException"),
        ("raise SystemExit(3)", "raised SystemExit: 3"),
        ("os._exit(7)", "crashed its worker"),
        ("re.match('(a+)+$', 'a' * 99 + 'b')", "did not finish within timeout_seconds = 0.5"),
    ],
)
def test_one_bad_sample_is_left_out_and_the_rest_are_scored_together(project, fault, message):
    source = f"""
        import os, re
        def letters(completions):
            if "bb" in completions:
                {fault}
            return [len(completions)] * len(completions)
    """
    group = score(source, timeout_seconds=0.5)
    assert rewards(group) == [2, None, 2]
    assert message in group.episodes[1].errors["letters"]


def test_a_reward_too_slow_for_a_group_scores_each_sample_alone(project):
    source = "import time\nletters = lambda completions: [time.sleep(0.4) or len(c) for c in completions]"
    assert rewards(score(source, timeout_seconds=1)) == [1, 2, 3]


def test_a_reward_in_a_package_imports_from_it(project):
    Path("mine").mkdir()
    Path("mine/__init__.py").write_text("A = 1")
    Path("mine/other.py").write_text("B = 2")
    Path("mine/score.py").write_text("from mine import A\nfrom .other import B\nf = lambda: [A + B] * 3")
    assert rewards(score("", function="mine.score:f")) == [3] * 3


def test_on_error_gives_a_failed_sample_its_score(project):
    source = "letters = lambda completions: [1 / (len(c) - 2) for c in completions]"
    assert rewards(score(source, on_error=-5)) == [-1, -5, 1]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_frozen_worker_is_replaced_and_loses_no_sample(project, number):
    pids = []

    def harm(group):
        pids.append(int(group.episodes[0].reward))
        os.kill(pids[0], number)

    source = "import os\nletters = lambda completions: [os.getpid()] * len(completions)"
    found = rewards(score(source, between=harm, timeout_seconds=0.5))
    assert None not in found and pids[0] not in found
    assert not psutil.pid_exists(pids[0])


def test_a_rewards_own_children_die_with_its_worker(project):
    source = "import subprocess\nletters = lambda completions: [subprocess.Popen(['sleep', '99']).pid] * 3"
    pid = int(rewards(score(source))[0])
    assert wait_for(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie", 5)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("letters = lambda completions: [1e999] * 3", "reward 'letters' returned infinity"),
        ("letters = lambda completions: [1]", "reward 'letters' returned 1 scores for 3 completions"),
        ("letters = lambda completions: 1.0", "reward 'letters' returned 1.0, not a list"),
        ("letters = lambda completions: ['1'] * 3", "reward 'letters' returned '1', which is not a number"),
        ("letters = lambda completions, solution: []", "no column 'solution', which reward 'letters' needs"),
        ("def leters(): pass", "has no 'letters'; it has: leters"),
        ("import nonesuch", "No module named 'nonesuch' (rewards.py line 1)"),
        ("def letters(:", "SyntaxError"),
    ],
)
def test_a_broken_contract_names_the_function(project, source, message):
    with pytest.raises(UserError) as caught:
        score(source, on_error=0)
    assert message in str(caught.value)


def test_a_built_in_refuses_a_row_without_an_answer(project):
    Path("train.jsonl").write_text('{"prompt": "a", "Solution": "1"}\n{"prompt": "b"}')
    with pytest.raises(UserError, match=r"line 2: reward 'exact_match' needs .* 'Solution'"):
        score("", overrides=["envs.0.rewards=[{function = 'exact_match', columns = {answer = 'solution'}}]"])


@pytest.fixture
def grader():
    """A service that answers with the statuses in `grader.statuses`, and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.busy += 1
            server.most = max(server.most, server.busy)
            threading.Event().wait(0.05)
            server.busy -= 1
            self.send_response(server.statuses.pop(0) if server.statuses else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.statuses, server.busy, server.most = [], 0, 0
        server.source = f"""
            import httpx
            def letters(completions):
                httpx.get("http://127.0.0.1:{server.server_port}", trust_env=False).raise_for_status()
                return [1] * len(completions)
        """
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_an_outage_is_waited_out_and_never_scored(project, grader):
    grader.statuses = [503, 429]
    assert rewards(score(grader.source, on_error=0)) == [1, 1, 1]


def test_a_refusal_is_not_an_outage(project, grader):
    grader.statuses = [400] * 9
    assert rewards(score(grader.source, on_error=0)) == [0, 0, 0]


def test_an_outage_past_its_limit_stops_the_run(project, grader):
    grader.shutdown()
    grader.server_close()
    with pytest.raises(UserError, match="reward 'letters' could not reach its service"):
        score(grader.source, on_error=0, outage_seconds=0.3)


def test_concurrent_calls_are_limited(project, grader):
    score(grader.source, overrides=["reward_workers=4"], groups=6, max_concurrent=1)
    assert grader.most == 1
