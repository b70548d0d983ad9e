"""A proxy in front of a test's daemon. It adds a prefix, records bodies, and can demand a key or dictate an answer."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from tests.support.server import Server

PREFIX = "/llm"
TIMINGS = {"cache_n": 0, "prompt_n": 1, "prompt_per_second": 1, "predicted_n": 1, "predicted_per_second": 1}


class Proxy(ThreadingHTTPServer):
    """The proxy. A test sets its attributes to change how it answers."""

    def __init__(self, daemon: Server) -> None:
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.daemon = daemon
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}/"
        self.key: str | None = None  # the API key that it demands
        self.seen: list[tuple[str, Any]] = []  # each request's path and JSON body
        self.deltas: list[dict[str, str]] | None = None  # the next chat's answer, in place of the model's
        self.pause_seconds = 0.0  # after each of those
        self.hangs = False  # after those, until the client leaves
        self.left = threading.Event()  # set when it has

    def bodies(self, path: str = "/v1/chat/completions") -> list[Any]:
        """Return the bodies that were sent to a path."""
        return [body for seen_path, body in self.seen if seen_path == path]


class _ProxyHandler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        proxy = self.server
        path = self.path.removeprefix(PREFIX)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
        is_open = not proxy.key or path == "/" or path.startswith("/console/static/")
        if path == self.path:
            self.send_error(404)
        elif not is_open and self.headers.get("Authorization") != f"Bearer {proxy.key}":
            self._send_head(401, [("Content-Type", "application/json")])
            self.wfile.write(b'{"error": {"message": "a key is needed"}}')
        else:
            proxy.seen.append((path, body and json.loads(body)))
            with suppress(ConnectionError):
                if proxy.deltas is not None and path.endswith("/chat/completions"):
                    self._dictate()
                else:
                    self._forward(path, body)

    do_POST = do_GET

    def _forward(self, path: str, body: bytes | None) -> None:
        sent_headers = {"Content-Type": "application/json", "Accept": self.headers.get("Accept", "*/*")}
        if request_id := self.headers.get("X-Request-Id"):
            sent_headers["X-Request-Id"] = request_id
        sending = self.server.daemon.sending(self.command, path, body, sent_headers)
        with sending as connection, connection.getresponse() as response:
            headers = [(name, value) for name, value in response.getheaders() if name != "Transfer-Encoding"]
            self._send_head(response.status, headers)
            while piece := response.read1():
                self.wfile.write(piece)

    def _dictate(self) -> None:
        """Stream the answer that the test has set, which is used once."""
        proxy = self.server
        deltas, proxy.deltas = proxy.deltas, None
        hangs, proxy.hangs = proxy.hangs, False
        self._send_head(200, [("Content-Type", "text/event-stream")])
        for delta in deltas:
            self._send_event({"choices": [{"delta": delta, "finish_reason": None}]})
            time.sleep(proxy.pause_seconds)
        if hangs:
            with suppress(ConnectionError):
                self.rfile.read()
            proxy.left.set()
        else:
            self._send_event({"choices": [{"delta": {}, "finish_reason": "stop"}], "timings": TIMINGS})
            self.wfile.write(b"data: [DONE]\n\n")

    def _send_event(self, event: Any) -> None:
        self.wfile.write(f": keep-alive\n\ndata: {json.dumps(event)}\n\n".encode())

    def _send_head(self, status: int, headers: list[tuple[str, str]]) -> None:
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


@contextmanager
def proxying(daemon: Server) -> Iterator[Proxy]:
    """Run a proxy in front of the daemon, for as long as the block."""
    with Proxy(daemon) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
