import asyncio
import json
import os
from pathlib import Path

import psutil
import pytest
from agents import TOKENIZER, Script, call, make_plan, opened, play, spell
from tiny import END_OF_TURN, wait_for

from skerry.envs.evaluation import Replay, evaluate_env
from skerry.episodes import Draw
from skerry.errors import UserError

TOOLS = '''
import asyncio, os, re, sys, time
from pathlib import Path

def add(a: int, b: int = 1):
    """Add."""
    return a + b

async def nap(json):
    await asyncio.sleep(0)
    return {"got": json}

def leave():
    sys.exit("bye")

def hang(how):
    exec(how)

class Tally:
    def reset(self, task):
        self._count = int(task.columns["answer"])
    def bump(self):
        self._count += 1
        return self._count
    def reward(self):
        return self._count / 10
    def close(self):
        with open("closed", "a") as file:
            file.write("x")

def meet(size: int):
    """Returns once that many episodes are in it."""
    Path(f"met-{os.urandom(4).hex()}").touch()
    while len(list(Path().glob("met-*"))) < size:
        time.sleep(0.01)

def seen(prompts, completions, completion_ids, log_extra):
    log_extra("seen", [repr(item) for item in zip(prompts, completions, completion_ids)])
    return [index for index in range(len(prompts))]
'''


def with_tools(*names, run=None, **settings):
    tools = [f"mine.py:{name}" for name in names]
    return make_plan(TOOLS, {"tools": tools, "rewards": ["mine.py:seen"], **settings}, **run or {})


def replies(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def test_turns_merge_into_one_sample_and_rewards_get_the_whole_conversation(project):
    script = Script(f"ab {call('add', json.dumps({'a': '2'}))}", "3")
    episode = play(with_tools("add"), script).episodes[0]
    (sample,) = episode.samples
    own = [*spell(script.lines[0]), END_OF_TURN, *spell("3"), END_OF_TURN]
    assert episode.sampled_ids == own and sample.ids[:-2] == script.requests[-1].prompt
    assert sample.weights == {"rl": [float(is_own) for is_own in sample.sampled]}
    assert sample.advantages == [-1.5 * is_own for is_own in sample.sampled]
    asked = {"type": "function", "function": {"name": "add", "arguments": {"a": "2"}}}
    conversation = [
        {"role": "assistant", "content": "ab", "tool_calls": [asked]},
        {"role": "tool", "name": "add", "content": "3"},
        {"role": "assistant", "content": "3"},
    ]
    assert episode.extras["seen"] == repr(([{"role": "user", "content": "Say 0"}], conversation, own))
    assert (episode.turns, episode.ending) == (2, "completed")
    assert len({request.seed for request in script.requests}) == 4 * 2


@pytest.mark.parametrize(
    ("line", "observation"),
    [
        (call("add", '{"a": "x"}'), "Error: TypeError: a: Input should be a valid integer"),
        (call("add", '{"a": 1, "c": 1}'), "Error: TypeError: c: Extra inputs"),
        (call("sub"), "Error: there is no tool 'sub'. The tools are: add"),
        ("<tool_call>{oops</tool_call>", "Error: the call cannot be read"),
    ],
)
def test_a_bad_call_is_an_observation(project, line, observation):
    episode = play(with_tools("add", isolate=False), Script(line, "")).episodes[0]
    assert replies(episode)[0].startswith(observation) and episode.reward == 0


def test_async_tools_and_tools_that_exit_answer_in_the_order_of_the_calls(project):
    episode = play(with_tools("nap", "leave"), Script(call("leave") + call("nap", '{"json": 1}'))).episodes[0]
    assert replies(episode)[:2] == ["Error: SystemExit: bye", '{"got": 1}']


@pytest.mark.parametrize("isolate", [True, False])
def test_a_class_is_made_for_each_episode_which_is_scored_at_max_turns(project, isolate):
    group = play(with_tools("Tally", rewards=[], max_turns=2, isolate=isolate), Script(call("bump")), task=3)
    assert [(replies(e), e.ending) for e in group.episodes] == [(["4", "5"], "max_turns")] * 4
    assert [episode.reward for episode in group.episodes] == pytest.approx([0.5] * 4)
    assert Path("closed").read_text() == "xxxx"


def test_a_tools_reply_never_passes_for_the_models_answer(project):
    plan = with_tools("add", rewards=["exact_match"], max_turns=1)
    episode = play(plan, Script(call("add", '{"a": 2}')), task=3).episodes[0]
    assert (replies(episode), episode.reward) == (["3"], 0)


def test_an_episode_that_fills_its_context_ends_and_is_scored(project):
    script = Script(call("add", '{"a": 2}'))
    episode = play(with_tools("add", max_episode_tokens=480), script).episodes[1]
    assert (episode.ending, episode.truncated, episode.reward) == ("max_tokens", True, 1)
    assert max(len(request.prompt) + request.max_tokens for request in script.requests) <= 480


@pytest.mark.parametrize(
    ("how", "closes"),
    [
        ("time.sleep(999)", 4),
        ("re.match('(a+)+b', 'a' * 99)", 4),
        ("import signal; signal.signal(15, signal.SIG_IGN); time.sleep(999)", 3),
        ("os.abort()", 3),
    ],
)
def test_a_tool_that_hangs_or_crashes_costs_only_its_own_episode(project, how, closes):
    lines = iter([call("hang", json.dumps({"how": how}))])
    plan = with_tools("hang", "Tally", timeout_seconds=1.5)
    before = psutil.Process().children(recursive=True)
    group = play(plan, Script(lambda _: next(lines, "done")))
    (lost,) = [episode for episode in group.episodes if episode.reward is None]
    assert ("crashed" if "abort" in how else "timeout_seconds = 1.5") in lost.errors["environment"]
    assert lost.samples[0].weights == {} and sorted(e.advantage for e, _ in group.scored) == [-1, 0, 1]
    assert Path("closed").read_text() == "x" * closes
    assert psutil.Process().children(recursive=True) == before


def test_all_episodes_are_in_their_tools_at_once(project):
    plan = with_tools("meet", run={"group_size": 32})
    group = play(plan, Script(call("meet", '{"size": 32}'), "done"))
    assert [episode.ending for episode in group.episodes] == ["completed"] * 32


def test_a_cancelled_episode_is_closed(project):
    plan = with_tools("hang", "Tally")
    script = Script(call("hang", json.dumps({"how": "Path(f'in-{os.getpid()}').touch(); time.sleep(999)"})))

    async def scenario():
        async with opened(plan) as env, asyncio.timeout(60):
            rollout = asyncio.create_task(env.rollout(Draw(env.name, 0, 0), script, 0))
            while len(list(Path().glob("in-*"))) < 4:
                await asyncio.sleep(0.01)
            rollout.cancel()
            await asyncio.wait([rollout])
            return Path("closed").read_text()

    assert asyncio.run(scenario()) == "xxxx"
    assert str(os.getpid()) not in {path.name[3:] for path in Path().glob("in-*")}


def test_an_evaluations_first_turns_can_be_replayed(project):
    plan, cached, live = with_tools("add"), Script(call("add", '{"a": 2}')), Script("live")

    async def scenario():
        async with opened(plan) as env:
            known = {r: await cached.generate(r) for index in range(4) for r in env.eval_requests(index)}
            return await evaluate_env(env, Replay(known, live), plan.config.eval, 0)

    record, _ = asyncio.run(scenario())
    assert (len(live.requests), record.metrics["turns"], record.metrics["tool_calls"]) == (4, 2, 1)


def test_sft_trains_each_answer_of_a_files_conversation_and_no_reply(project):
    asked = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 2}'}}]}
    rest = [{"role": "tool", "content": "3"}, {"role": "assistant", "content": "three"}]
    Path("train.jsonl").write_text(json.dumps({"prompt": [{"role": "user", "content": "Hi"}, asked, *rest]}))
    (sample,) = play(with_tools("add", algorithm={"type": "sft"}), None).samples
    trained = [token for token, weight in zip(sample.completion, sample.weights["ce"], strict=True) if weight]
    written = '<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>'
    assert TOKENIZER.decode(trained) == f"{written}<|end|>three<|end|>"
    assert sample.sampler_logprobs == []


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("x = 3", {"tools": ["mine.py:x"]}, "neither a function nor a class"),
        ("import io\ndef x(a: io.BytesIO): ...", {"tools": ["mine.py:x"]}, "parameters of tool 'x'"),
        ("class X: ...", {"tools": ["mine.py:X"]}, "no public method"),
        ("def x(): ...", {"tools": ["mine.py:x"] * 2}, "two tools are named 'x'"),
        ("def x(): ...", {"tools": ["x"]}, "must be like 'file.py:name'"),
        ("def x(): ...", {"tools": ["mine.py:x"], "rewards": []}, "grpo needs `rewards`"),
        (
            "def x(): ...",
            {"tools": ["mine.py:x"], "renderer_config.chat_template": False},
            "need a chat template",
        ),
    ],
)
def test_bad_tools_are_refused_before_anything_starts(project, source, settings, message):
    with pytest.raises(UserError, match=message):
        make_plan(source, settings)


def test_what_a_hung_tool_has_started_ends_with_its_episode(project):
    how = "os.system('sleep 99 & echo $! >> pids; wait')"
    plan, script = with_tools("hang", timeout_seconds=1), Script(call("hang", json.dumps({"how": how})))

    async def scenario():
        async with opened(plan) as env:
            await env.rollout(Draw(env.name, 0, 0), script, 0)
            pids = set(map(int, Path("pids").read_text().split()))
            wait_for(
                lambda: (
                    not [p for p in psutil.process_iter(["cmdline"]) if p.pid in pids and p.info["cmdline"]]
                ),
                5,
            )
            return len(pids)

    assert asyncio.run(scenario()) == 4


def test_a_reply_that_cannot_fit_ends_the_episode_without_being_tokenised(project, monkeypatch):
    plan = make_plan(
        "def flood():\n    return 'x' * 3_000_000", {"tools": ["mine.py:flood"], "rewards": ["exact_match"]}
    )
    monkeypatch.setattr("skerry.model.transcript.Transcript.hear", None)
    assert [episode.ending for episode in play(plan, Script(call("flood"))).episodes] == ["max_tokens"] * 4
