"""A proxy on loopback that makes one of the tests' own servers fail."""

import re
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

CUT, LOST_REPLY, TORN_REPLY = "cut", "lost reply", "torn reply"
_REQUEST = re.compile(rb"(GET|HEAD|PUT|POST|PATCH|DELETE) /")


@dataclass
class Outage:
    """Of the requests whose start matches `only`, `after` pass and the next `length` fail."""

    how: int | str  # a status, or one of the three above; with the last two the server acts on the request
    after: int = 0
    length: float = 1
    only: bytes = b""
    code: str = "InternalError"  # in the body that goes with a status, as S3 has it
    hits: int = 0


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.target) as server:
            for end in (self.request, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._relay(self.request, server)

    def _relay(self, client, server):
        outage, is_websocket = None, False
        while data := (source := select.select([client, server], [], [])[0][0]).recv(2**20):
            if source is server:
                if outage and not data.startswith(b"HTTP/1.1 100"):
                    return client.sendall(data[:-1] if outage.how == TORN_REPLY else b"")
                client.sendall(data)
                continue
            if is_websocket or _REQUEST.match(data):
                outage = self.server.count(data)
                if outage and (is_websocket or outage.how == CUT):
                    return None
                if outage and isinstance(outage.how, int):
                    return self._refuse(client, outage, has_body=not data.startswith(b"HEAD"))
                is_websocket |= b"upgrade: websocket" in data.lower()
            server.sendall(data)
        return None

    def _refuse(self, client, outage, has_body):
        body = f"<Error><Code>{outage.code}</Code><Message>{outage.code}</Message></Error>" * has_body
        head = f"HTTP/1.1 {outage.how} Failed\r\nconnection: close\r\ncontent-length: {len(body)}"
        client.sendall(f"{head}\r\n\r\n{body}".encode())
        client.shutdown(socket.SHUT_WR)
        while client.recv(2**20):  # to close with bytes unread would reset the connection instead
            pass


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 128

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Connection)
        parts = urlsplit(url)
        assert parts.hostname == "127.0.0.1"
        self.target, self.url = (
            ("127.0.0.1", parts.port),
            f"http://127.0.0.1:{self.server_address[1]}{parts.path}",
        )
        self.outage, self.requests, self._lock = None, 0, threading.Lock()

    def count(self, request):
        """The outage, if it hits this request."""
        with self._lock:
            self.requests += 1
            if not ((outage := self.outage) and re.match(outage.only, request, re.DOTALL)):
                return None
            outage.after -= 1
            if outage.after >= 0 or outage.hits >= outage.length:
                return None
            outage.hits += 1
            return outage


@contextmanager
def proxy_for(url):
    with Proxy(url) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
