"""For tests of monitors: Prime's platform on loopback, and readers of what Prefect and wandb were sent."""

import gzip
import json
import struct
import threading
from contextlib import contextmanager
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from prefect.client.schemas.filters import FlowRunFilter

from skerry.store.run_store import RunStore

NASTY = (
    "# Title | a | b |\n\n**bold** `code` ```\n</td></table><script>window.ran = 1</script>\n\n"
    "![image](/planted.png) <img src=/planted.png onerror='window.ran = 1'> [link](/planted)\n"
    "www.example.com\n```mermaid\n&amp; \x1b[31m \u202e"
)


def artifacts(prefect, status):
    only = FlowRunFilter(id={"any_": [RunStore(status.run).last_attempt().flow_run_id]})
    return prefect.read_artifacts(flow_run_filter=only)


@contextmanager
def prime_platform(monkeypatch):
    """The routes that prime-runs calls. `failing` has the status that some answer, or None to hang."""
    seen = SimpleNamespace(runs=[], rows=[], episodes=[], endings=[], keys=set(), failing={}, failures=0)
    released = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, route = self.rfile.read(int(self.headers["Content-Length"])), self.path.rpartition("/")[2]
            status, answer = seen.failing.get(route, 200), {}
            seen.keys.add(self.headers["Authorization"])
            seen.failures += status != 200
            if status is None:
                released.wait()
                return
            if status != 200:
                pass
            elif route == "external-runs":
                seen.runs.append(json.loads(body))
                answer = {"run": {"id": f"remote-{len(seen.runs)}"}}
            elif route == "metrics":
                seen.rows.append(json.loads(body))
            elif route == "traces":
                form = message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body)
                lines = gzip.decompress(form.get_payload()[-1].get_payload(decode=True))
                seen.episodes += map(json.loads, lines.splitlines())
                answer = {"upload_id": "0" * 64, "status": "committed"}
            else:
                seen.endings.append((route, json.loads(body)))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_PUT = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        seen.url = f"http://127.0.0.1:{server.server_port}"
        for name in ("PRIME_API_BASE_URL", "PRIME_TRACES_URL", "PRIME_FRONTEND_URL"):
            monkeypatch.setenv(name, seen.url)
        monkeypatch.setenv("PRIME_API_KEY", "planted-prime-key")
        monkeypatch.setenv("PRIME_TEAM_ID", "our-team")
        monkeypatch.setenv("PRIME_TRACES_OPT_OUT", "false")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            yield seen
        finally:
            released.set()
            server.shutdown()


def confine_wandb(monkeypatch, folder, url):
    """Every address that it knows is that one on loopback, and every folder is below that one."""
    for name in ("BASE_URL", "X_STATS_COREWEAVE_METADATA_BASE_URL"):
        monkeypatch.setenv(f"WANDB_{name}", url)
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR", "ARTIFACT_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(folder / name.lower()))
    monkeypatch.setenv("NETRC", str(folder / "netrc"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_SILENT", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def wandb_records(folder):
    """Of an offline run, by kind. Its file is a LevelDB log: blocks of 32 KiB, and a header a piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("*.wandb")
    content, at, whole, records = file.read_bytes(), 7, b"", {}
    while at + 7 <= len(content):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        whole, at = whole + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            record, whole = Record.FromString(whole), b""
            name = record.WhichOneof("record_type")
            records.setdefault(name, []).append(getattr(record, name))
    return records


def wandb_values(items):
    return {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}
