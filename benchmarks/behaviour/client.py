"""An HTTP client for one server on loopback."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.client import HTTPConnection
from queue import Empty, SimpleQueue
from typing import Any, Self

REQUESTS_AT_ONCE = 8
TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class HttpCall:
    """A request to send. A body of bytes goes as it is, and any other as JSON. With no body it is a GET by default."""

    path: str
    body: Any = None
    method: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class HttpReply:
    status: int
    headers: dict[str, str]  # names are in lower case
    text: str

    def json(self) -> Any:
        return json.loads(self.text)


class Client:
    """Sends calls over connections that it keeps open. In replies, each key of `replacements` becomes its value."""

    def __init__(self, port: int, replacements: Mapping[str, str]) -> None:
        self._port = port
        self._replacements = replacements
        self._idle_connections: SimpleQueue[HTTPConnection] = SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while not self._idle_connections.empty():
            self._idle_connections.get().close()

    def send(self, call: HttpCall) -> HttpReply:
        try:
            connection = self._idle_connections.get_nowait()
        except Empty:
            connection = HTTPConnection("127.0.0.1", self._port, timeout=TIMEOUT_SECONDS)
        is_encoded = call.body is None or isinstance(call.body, bytes)
        data = call.body if is_encoded else json.dumps(call.body).encode()
        method = call.method or ("GET" if data is None else "POST")
        connection.request(method, call.path, data, {"Content-Type": "application/json", **call.headers})
        response = connection.getresponse()
        text = response.read().decode(errors="backslashreplace")
        self._idle_connections.put(connection)
        for old, new in self._replacements.items():
            text = text.replace(old, new)
        return HttpReply(response.status, {name.lower(): value for name, value in response.getheaders()}, text)

    def send_all(self, calls: Mapping[str, HttpCall]) -> dict[str, HttpReply]:
        """Each call's reply, by its name. Several are in flight at once, so they share the engine's batches."""
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            return dict(zip(calls, pool.map(self.send, calls.values()), strict=True))
