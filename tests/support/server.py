"""Real daemons on loopback, and a plain HTTP client for them."""

import copy
import http.client
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import psutil

TREADLE = (sys.executable, "-m", "treadle.daemon.cli")
TIMEOUT_SECONDS = 180


def eventually(condition: Callable[[], Any], seconds: float = TIMEOUT_SECONDS) -> Any:
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return value


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def strict_json(text: str | bytes) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    raw: bytes

    @property
    def json(self) -> Any:
        return strict_json(self.raw)

    @property
    def events(self) -> list[Any]:
        """A stream's JSON events."""
        return [strict_json(line[6:]) for line in self.raw.split(b"\n") if line.startswith(b"data: {")]


class Stream:
    """A response that is read as it arrives."""

    def __init__(self, response: http.client.HTTPResponse) -> None:
        self.response = response

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        while line := self.response.readline():
            if line.startswith(b"data: {"):
                return strict_json(line[6:])
        raise StopIteration


class Server:
    """`treadle serve` in a session and a temporary folder of its own, so that whatever it leaves can be found."""

    def __init__(self, flags: Sequence[object], folder: Path, port: int, command: Sequence[str] = TREADLE) -> None:
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.key: str | None = None  # sent with every request that has no headers of its own
        self.tls: ssl.SSLContext | None = None
        self.source_address: tuple[str, int] | None = None
        self.temp = folder / "t"
        self.temp.mkdir()
        self._log = folder / "log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, "serve", "--port", str(port), *map(str, flags)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"TMPDIR": str(self.temp)},
                start_new_session=True,
            )

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def with_key(self, key: str | None) -> "Server":
        """The same daemon, as the holder of this key calls it."""
        other = copy.copy(self)
        other.key = key
        return other

    def from_address(self, ip: str) -> "Server":
        """The same daemon, as a client at another loopback address calls it."""
        other = copy.copy(self)
        other.source_address = ip, 0
        return other

    def processes(self) -> list[psutil.Process]:
        """The daemon and all that it started, orphans included."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, ProcessLookupError):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def health(self) -> int | None:
        try:
            return self.get("/health").status
        except ConnectionError:
            return None

    def wait_until_ready(self) -> None:
        eventually(lambda: self.process.poll() is not None or self.health() == 200)
        assert self.process.poll() is None, self.log
        eventually(lambda: re.search('(^|"message": ")Serving on', self.log, re.MULTILINE))

    def stop(self, number: int = signal.SIGTERM) -> int:
        self.process.send_signal(number)
        return self.process.wait(30)

    def workers(self) -> list[dict[str, Any]]:
        return self.get("/workers").json

    def busy_slots(self) -> int:
        return sum(slot["is_processing"] for slot in self.get("/slots").json)

    def get(self, path: str) -> Answer:
        return self.request("GET", path)

    def post(self, path: str, body: Any, headers: dict[str, str] | None = None) -> Answer:
        """Bytes are sent as they are, and anything else as JSON."""
        return self.request("POST", path, body, headers)

    def ask(self, path: str, body: Any) -> Any:
        """The JSON of an answer that must be a 200."""
        answer = self.post(path, body)
        assert answer.status == 200, answer.raw
        return answer.json

    def request(self, method: str, path: str, body: Any = None, headers: dict[str, str] | None = None) -> Answer:
        with self.sending(method, path, body, headers) as connection, connection.getresponse() as response:
            return Answer(response.status, response.headers, response.read())

    @contextmanager
    def stream(self, path: str, body: dict[str, Any]) -> Iterator[Stream]:
        """Leaving the block closes the socket."""
        with self.sending("POST", path, body | {"stream": True}) as connection, connection.getresponse() as response:
            assert response.status == 200, response.read()
            yield Stream(response)

    @contextmanager
    def sending(
        self, method: str, path: str, body: Any = None, headers: dict[str, str] | None = None
    ) -> Iterator[http.client.HTTPConnection]:
        """A request that has been sent, and whose answer is not yet read."""
        connect = partial(http.client.HTTPSConnection, context=self.tls) if self.tls else http.client.HTTPConnection
        usual = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        connection = connect("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS, source_address=self.source_address)
        with closing(connection):
            data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
            connection.request(method, path, data, usual if headers is None else headers)
            yield connection


@contextmanager
def starting(*flags: object, port: int | None = None, command: Sequence[str] = TREADLE) -> Iterator[Server]:
    """A daemon that may not be ready yet. Afterwards it is ended, with anything that it left running."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for Ray's sockets, unlike pytest's
        server = Server(flags, Path(folder), port or free_port(), command)
        try:
            yield server
        finally:
            with suppress(subprocess.TimeoutExpired):
                server.stop(signal.SIGINT)  # which waits for no request
            for process in server.processes():
                with suppress(psutil.Error):
                    process.kill()
            server.process.wait()


@contextmanager
def serving(*flags: object, port: int | None = None, command: Sequence[str] = TREADLE) -> Iterator[Server]:
    """A ready daemon, which must never log a traceback."""
    with starting(*flags, port=port, command=command) as server:
        server.wait_until_ready()
        yield server
        assert "Traceback" not in server.log, server.log
