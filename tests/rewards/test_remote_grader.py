import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from agents import Script, call, make_plan, play

from skerry.errors import UserError


@pytest.fixture
def grader(project, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.calls.append((self.headers["authorization"], body))
            is_real = body["completions"][0][-1]["content"] == "real"
            fault = server.faults.pop(0) if is_real and server.faults else 200
            if fault in ("hang", "drop"):
                return time.sleep(0.5 if fault == "hang" else 0)
            self.send_response(fault)
            self.end_headers()
            self.wfile.write(json.dumps({"scores": list(range(len(body["prompts"])))}).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("GRADER_KEY", "sesame")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.faults = [], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def graded(grader, **args):
    args = {"url": f"http://127.0.0.1:{grader.server_port}/", "api_key_env": "GRADER_KEY", **args}
    settings = {
        "tools": ["mine.py:ping"],
        "rewards": [{"function": "remote_grader", "args": args, "on_error": -1}],
    }
    return play(
        make_plan("def ping(): return 'pong'", settings, reward_workers=1), Script(call("ping"), "real")
    )


def test_every_kind_of_outage_is_waited_out_and_loses_no_sample(grader):
    grader.faults = ["hang", "drop", 503]
    group = graded(grader, request_seconds=0.3)
    assert [episode.reward for episode in group.episodes] == [0, 1, 2, 3] and grader.faults == []
    key, body = grader.calls[-1]
    assert (key, body["answer"], body["prompts"][0]) == (
        "Bearer sesame",
        ["0"] * 4,
        [{"role": "user", "content": "Say 0"}],
    )
    assert [message["content"] for message in body["completions"][0]] == ["", "pong", "real"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"url": "http://me:sesame@127.0.0.1/"}, "hold no key"),
        ({"api_key_env": "sesame"}, "args.api_key_env"),
        ({"request_seconds": 60}, "must be below timeout_seconds"),
    ],
)
def test_bad_settings_are_refused_without_showing_a_key(grader, args, message):
    with pytest.raises(UserError, match=message) as caught:
        graded(grader, **args)
    assert "sesame" not in str(caught.value)
