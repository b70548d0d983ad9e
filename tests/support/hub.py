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
    refuses_downloads: bool = False  # answers 403 for every file
    tags: dict[str, dict[str, bytes]] = field(default_factory=dict)  # the files of older revisions

    @property
    def commit(self) -> str:
        return commit_of(self.files)


def commit_of(files: dict[str, bytes]) -> str:
    return hashlib.sha1(b"".join(name.encode() + data for name, data in files.items())).hexdigest()


@contextmanager
def serve_hub() -> Iterator[Hub]:
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            path = unquote(urlsplit(self.path).path)
            files = self.files_asked_for(path)
            self.commit = commit_of(files)
            name = path.removeprefix(f"/{REPO}/resolve/{self.commit}/")
            if hub.down:
                return
            listings = [f"/api/models/{REPO}/revision/{revision}" for revision in (self.commit, *hub.tags)]
            if path in (f"/api/models/{REPO}", *listings):
                listing = {"id": REPO, "sha": self.commit, "siblings": [{"rfilename": file} for file in files]}
                self.answer(200, json.dumps(listing).encode())
            elif path.startswith(f"/api/models/{REPO}/revision/"):
                self.answer(404, b"{}", "RevisionNotFound")
            elif name in files and hub.refuses_downloads:
                self.answer(403, b"{}", "Forbidden")
            elif name in files:
                hub.downloads += [name] if self.command == "GET" else []
                self.answer_with_file(name, files[name])
            else:
                self.answer(404, b"{}")

        def do_HEAD(self) -> None:
            self.do_GET()

        def answer_with_file(self, name: str, body: bytes) -> None:
            content_range = ""
            if hub.takes_ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
                first = int(asked[1])
                last = min(int(asked[2] or len(body)), len(body) - 1)
                content_range = f"bytes {first}-{last}/{len(body)}"
                body = body[first : last + 1]
            hub.sent_bytes[name] += len(body) if self.command == "GET" else 0
            with suppress(ConnectionError):  # a client may hang up once it has enough
                self.answer(206 if content_range else 200, body, content_range=content_range)

        def files_asked_for(self, path: str) -> dict[str, bytes]:
            for tag, files in hub.tags.items():
                if path.endswith(f"/revision/{tag}") or commit_of(files) in path:
                    return files
            return hub.files

        def answer(self, status: int, body: bytes, error_code: str = "RepoNotFound", content_range: str = "") -> None:
            self.send_response(status)
            if content_range:
                self.send_header("Content-Range", content_range)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header(*(("X-Repo-Commit", self.commit) if status < 300 else ("X-Error-Code", error_code)))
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
