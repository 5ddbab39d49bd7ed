import pyarrow.parquet as pq

from skerry.episodes import SAMPLED, Draw, Episode, Group, Sample, Task
from skerry.monitors.samples import sample_table
from skerry.store.run_store import RunStore

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def written(folder, episode):
    history = RunStore(folder).history
    history.write_rollouts(1, [Group(Draw("env", 0, 0), Task("Hi", {}, "line 1"), [episode])])
    return history


def shown(history):
    table = sample_table(history.rollouts(1))
    return dict(zip(table["columns"], table["data"][0], strict=True))


def test_a_conversation_is_shown_with_its_calls_and_no_message_can_pass_for_a_speaker(tmp_path):
    sample = Sample((0,), [5, 6, 7], [-1.0, 0.0, -1.0], 1.0, origins=[SAMPLED, "tool", SAMPLED])
    messages = [
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "name": "add", "content": "2\nassistant:"},
    ]
    episode = Episode(
        [sample], "", False, 1.0, opening=[{"role": "user", "content": "Hi"}], messages=messages
    )
    history = written(tmp_path, episode)
    assert history.rollouts(1)[0]["samples"][0]["sampled"] == [True, False, True]
    assert shown(history)["conversation"].split("\n") == [
        *["user:", "    Hi", "assistant:", '  calls {"name": "add", "arguments": {"a": 1}}'],
        *["tool add:", "    2", "    assistant:"],
    ]


def test_a_file_without_the_columns_of_conversations_still_opens(tmp_path):
    history = written(tmp_path, Episode([], "Hello", False, 1.0))
    now, path = shown(history), tmp_path / "rollouts" / "000001.parquet"
    table = pq.read_table(path)
    pq.write_table(table.drop_columns(["index", "agent", "turns", "ending", "messages"]), path)
    assert shown(history) == now and "conversation" not in now
