"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "owner/tiny"


@dataclass
class Hub:
    url: str = ""
    files: dict[str, bytes] = field(default_factory=dict)  # of REPO, its only repository
    downloads: list[str] = field(default_factory=list)
    down: bool = False  # hangs up on every request
    takes_ranges: bool = True
    sent_bytes: Counter[str] = field(default_factory=Counter)  # of each file

    @property
    def commit(self) -> str:
        return hashlib.sha1(b"".join(name.encode() + data for name, data in self.files.items())).hexdigest()


@contextmanager
def serve_hub() -> Iterator[Hub]:
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            path = unquote(urlsplit(self.path).path)
            name = path.removeprefix(f"/{REPO}/resolve/{hub.commit}/")
            if hub.down:
                return
            if path == f"/api/models/{REPO}":
                listing = {"id": REPO, "sha": hub.commit, "siblings": [{"rfilename": file} for file in hub.files]}
                self.answer(200, json.dumps(listing).encode())
            elif name in hub.files:
                hub.downloads += [name] if self.command == "GET" else []
                self.answer_with_file(name)
            else:
                self.answer(404, b"{}")

        def do_HEAD(self) -> None:
            self.do_GET()

        def answer_with_file(self, name: str) -> None:
            body = hub.files[name]
            content_range = ""
            if hub.takes_ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
                first = int(asked[1])
                last = min(int(asked[2] or len(body)), len(body) - 1)
                content_range = f"bytes {first}-{last}/{len(body)}"
                body = body[first : last + 1]
            hub.sent_bytes[name] += len(body) if self.command == "GET" else 0
            with suppress(ConnectionError):  # a client may hang up once it has enough
                self.answer(206 if content_range else 200, body, content_range)

        def answer(self, status: int, body: bytes, content_range: str = "") -> None:
            self.send_response(status)
            if content_range:
                self.send_header("Content-Range", content_range)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header(*(("X-Repo-Commit", hub.commit) if status < 300 else ("X-Error-Code", "RepoNotFound")))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        hub.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
