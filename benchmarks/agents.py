"""Times what slow tools, a hang and a grader's outage cost 32 three-turn episodes. Use an idle machine."""

import argparse
import json
import random
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

import skerry


class Sleepy:
    """Answers three turns, whatever is said, and sleeps on one of them."""

    def __init__(self, seconds=0, hang_marker=None):
        self._turn, self._slow_turn = 0, random.randrange(3)
        self._seconds, self._hang_marker = seconds, hang_marker

    def reset(self, task):
        return task.prompt

    def step(self, message):
        if self._turn == self._slow_turn:
            time.sleep(self._seconds)
        if self._hang_marker and _is_first(self._hang_marker):
            while True:
                pass
        self._turn += 1
        return "Name another one.", 0.0, self._turn == 3


def _is_first(marker):
    try:
        Path(marker).mkdir()
    except FileExistsError:
        return False
    return True


class Grader(BaseHTTPRequestHandler):
    """Down for `server.seconds` from the first real group on."""

    def do_POST(self):
        completions = json.loads(self.rfile.read(int(self.headers["content-length"])))["completions"]
        if len(completions[0]) > 1:
            self.server.back_at = self.server.back_at or time.monotonic() + self.server.seconds
        self.send_response(503 if time.monotonic() < self.server.back_at else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"scores": [1] * len(completions)}).encode())

    def log_message(self, *_):
        pass


def run(options, folder, name, steps=1, args=None, **env):
    """Equal rewards leave the weights alone, so that every run samples the same tokens."""
    data = Path(folder, "tasks.jsonl")
    things = ["colour", "fruit", "city", "bird"]
    data.write_text("".join(json.dumps({"prompt": f"Name a {thing}."}) + "\n" for thing in things))
    environment = {"import_path": f"{Path(__file__).resolve()}:Sleepy", "args": args or {}}
    config = {
        "name": name,
        "model": options.model,
        "store": folder,
        "steps": steps,
        "groups_per_step": 4,
        "sampling": {"max_tokens": options.max_tokens},
        "inference": {"type": "vllm", "executable": options.vllm} if options.vllm else {"type": "local"},
        "envs": [{"name": "e", "data": data, "environment": environment, **env}],
    }
    return skerry.train(config).steps


def sleeping(options, folder):
    quick, slow = (run(options, folder, f"sleep-{s}", options.steps, {"seconds": s}) for s in (0, 3))
    added = [b.seconds - a.seconds for a, b in zip(quick, slow, strict=True)]
    times = [", ".join(f"{step.seconds:.1f}" for step in steps) for steps in (quick, slow)]
    return f"steps of {times[0]} s became {times[1]} s: the median step gained {median(added):.1f} s"


def hanging(options, folder):
    (step,) = run(options, folder, "hang", args={"hang_marker": f"{folder}/hung"}, timeout_seconds=5)
    return f"{32 * step.metrics['envs/e/endings/failed']:g} of 32 episodes lost, in {step.seconds:.1f} s"


def outage(options, folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Grader) as server:
        server.back_at, server.seconds = 0, 60
        threading.Thread(target=server.serve_forever, daemon=True).start()
        grader = {"function": "remote_grader", "args": {"url": f"http://127.0.0.1:{server.server_port}"}}
        (step,) = run(options, folder, "outage", rewards=[grader])
        server.shutdown()
    lost = 32 * step.metrics["envs/e/errors/remote_grader"]
    return f"{lost:g} of 32 episodes lost, mean reward {step.reward:g}, in {step.seconds:.1f} s"


def main():
    cases = {case.__name__: case for case in (sleeping, hanging, outage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(cases), default=list(cases))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vllm", help="the executable, in place of the local engine")
    parser.add_argument("--max-tokens", type=int, default=16)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = [f"{name}: {cases[name](options, folder)}" for name in options.cases]
    print("\n".join(results))


if __name__ == "__main__":
    main()
