"""The reference SecRLEnv service. It runs nothing that a model writes: its commands are simulated."""

import argparse
import hmac
import json
import sys
import threading
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from skerry.envs.secrlenv.puzzle import Puzzle
from skerry.envs.secrlenv.signing import GRADED, OUTCOME_SCHEMA, Key, read_key
from skerry.errors import UserError

Response = tuple[int, dict[str, Any]]

_MAX_BODY_BYTES = 2**24
_REMEMBERED_CLOSES = 100_000


@dataclass
class _Episode:
    task: str
    assignment: dict[str, Any]
    puzzle: Puzzle
    answer: str | None = None
    signed: dict[str, Any] | None = None


class ReferenceService(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, key: Key, host: str = "127.0.0.1", port: int = 0, capacity: int = 256) -> None:
        super().__init__((host, port), _Handler)
        self.key, self.capacity = key, capacity
        self.episodes: dict[str, _Episode] = {}
        self._closed: OrderedDict[str, None] = OrderedDict()
        self._lock = threading.Lock()

    def respond(self, path: str, body: Any) -> Response:
        with self._lock:
            match path.strip("/").split("/"), body:
                case ["health"], _:
                    return 200, {"open": len(self.episodes)}
                case ["episodes"], {"episode": str(name), "task": str(task), "assignment": dict(assignment)}:
                    return self._create(name, task, assignment)
                case ["episodes", name, "close"], _:
                    self.episodes.pop(name, None)
                    self._closed[name] = None
                    if len(self._closed) > _REMEMBERED_CLOSES:
                        self._closed.popitem(last=False)
                    return 200, {}
                case ["episodes", name, action], _ if name in self.episodes:
                    return self._act(name, action, body)
            return 400, {"reason": "no such call or episode"}

    def _create(self, name: str, task: str, assignment: dict[str, Any]) -> Response:
        if name in self._closed:  # its close has overtaken it
            return 409, {"reason": "closed"}
        if name not in self.episodes:
            if len(self.episodes) >= self.capacity:
                return 503, {"reason": "capacity"}
            self.episodes[name] = _Episode(task, assignment, Puzzle(task))
        return 200, {}

    def _act(self, name: str, action: str, body: Any) -> Response:
        episode = self.episodes[name]
        match action, body:
            case "execute", {"command": str(command)}:
                return 200, {"output": episode.puzzle.execute(command)}
            case "submit", {"answer": str(answer)}:
                episode.answer = answer if episode.answer is None else episode.answer
                return 200, {}
            case "evaluate", {"status": str(status)} if status in GRADED:
                outcome = {
                    "schema": OUTCOME_SCHEMA,
                    "status": status,
                    "reward": episode.puzzle.grade(episode.answer),
                    "episode": name,
                    "task": episode.task,
                    "assignment": episode.assignment,
                }
                episode.signed = episode.signed or {"outcome": outcome, "signature": self.key.sign(outcome)}
                return 200, episode.signed
        return 400, {"reason": "no such call"}


class _Handler(BaseHTTPRequestHandler):
    server: ReferenceService
    timeout = 60
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        status, answer = self._response()
        content = json.dumps(answer).encode()
        with suppress(ConnectionError):  # a client that is draining hangs up
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, format: str, *arguments: Any) -> None:
        """A line for each call would bury the one that says where it listens."""

    def _response(self) -> Response:
        shown = self.headers.get("Authorization", "").encode()
        if not hmac.compare_digest(shown, f"Bearer {self.server.key.token}".encode()):
            return 401, {"reason": "wrong token"}
        try:
            size = int(self.headers.get("Content-Length", 0))
            if not 0 <= size <= _MAX_BODY_BYTES:
                return 413, {"reason": "too large"}
            body = json.loads(self.rfile.read(size) or b"null")
        except (ValueError, RecursionError, OSError):
            return 400, {"reason": "not JSON"}
        return self.server.respond(self.path, body)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8765)
    parser.add_argument("--capacity", type=int, default=256, help="episodes that may be open at a time")
    parser.add_argument("--key-file", help="in place of the variable SECRLENV_KEY")
    options = parser.parse_args()
    try:
        key = read_key("SECRLENV_KEY", options.key_file)
        service = ReferenceService(key, options.host, options.port, options.capacity)
    except (UserError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"Serving on http://{options.host}:{service.server_port}", file=sys.stderr, flush=True)
    with service, suppress(KeyboardInterrupt):
        service.serve_forever()


if __name__ == "__main__":
    main()
