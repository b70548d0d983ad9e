"""A blocking HTTP client for a daemon's routes. Since its calls block, Ctrl-C lands in them and ends the connection."""

import http.client
import json
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlencode, urlsplit

from treadle.workers.protocol.errors import TreadleError

Json = dict[str, Any]

CONNECT_TIMEOUT_SECONDS = 10
KEY_HINT = "; check --api-key, since TREADLE_API_KEY is sent to no --url, and only to where its daemon listens"
MAX_REPLY_BYTES = 64 << 20  # of a whole reply, or of one event
MAX_ERROR_BYTES = 1 << 16


class DaemonStatusError(TreadleError):
    """The daemon was reached, and answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class DaemonClient:
    """Calls one daemon, with a new connection for each call. Every failure is a TreadleError."""

    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        """`model` is for every call, where the daemon has several."""
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
                raise ValueError
            self._host = parts.hostname
            self._port = parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            raise TreadleError("--url must be like http://127.0.0.1:8080, with no user or password") from None
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise TreadleError("--api-key must be printable ASCII")
        self._connection_type = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._path_prefix = parts.path.rstrip("/").removesuffix("/v1")  # people paste the base URL of OpenAI's clients
        self._query = f"?{urlencode({'model': model}, errors='replace')}" if model else ""
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        self.url = f"{parts.scheme}://{parts.netloc}{self._path_prefix}"

    def request_json(self, path: str, body: Json | None = None) -> Json:
        """A route's JSON reply: to a POST of `body`, or to a GET if there is none."""
        with self._open(path, body) as response:
            with self._translating_network_errors():
                raw = response.read(MAX_REPLY_BYTES)
            return self._decode(raw)

    def stream(self, path: str, body: Json) -> Generator[Json, None, None]:
        """The server-sent events of a streamed request. Closing the generator cancels the request."""
        with self._open(path, body | {"stream": True}) as response:
            while True:
                with self._translating_network_errors():
                    line = response.readline(MAX_REPLY_BYTES)
                if not line:
                    return
                if line.startswith(b"data: {"):
                    event = self._decode(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise DaemonStatusError(500, _error_message(event) or "the answer failed")
                    yield event

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        if not text and not add_special:
            return []
        body = {"content": text, "add_special": add_special, "parse_special": parse_special}
        return list(self.request_json("/tokenize", body)["tokens"])

    def detokenize(self, tokens: list[int]) -> str:
        if not tokens:
            return ""
        return str(self.request_json("/detokenize", {"tokens": tokens})["content"])

    @contextmanager
    def _open(self, path: str, body: Json | None) -> Iterator[http.client.HTTPResponse]:
        """Sends a request, and yields its response if the status is 200."""
        method = "GET" if body is None else "POST"
        data = None if body is None else json.dumps(body).encode()
        with self._translating_network_errors():
            connection = self._connection_type(self._host, self._port, timeout=CONNECT_TIMEOUT_SECONDS)
        with closing(connection):
            with self._translating_network_errors():
                connection.connect()
                connection.sock.settimeout(None)  # a queue or a long prompt takes as long as it takes
                connection.request(method, self._path_prefix + path + self._query, data, self._headers)
                response = connection.getresponse()
            with response:
                if response.status != 200:
                    raise self._status_error(response)
                yield response

    @contextmanager
    def _translating_network_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise TreadleError(f"cannot talk to a daemon at {self.url}: {cause}") from None

    def _decode(self, raw: bytes) -> Json:
        reply = _parse_object(raw)
        if reply is None:
            raise TreadleError(f"{self.url} does not answer as a Treadle daemon does")
        return reply

    def _status_error(self, response: http.client.HTTPResponse) -> DaemonStatusError:
        with self._translating_network_errors():
            raw = response.read(MAX_ERROR_BYTES)
        message = _error_message(_parse_object(raw)) or f"{self.url} answered {response.status} {response.reason}"
        if response.status in (401, 403):
            message += KEY_HINT
        return DaemonStatusError(response.status, message)


def _parse_object(raw: bytes) -> Json | None:
    try:
        parsed = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None


def _error_message(body: Json | None) -> str | None:
    match body:
        case {"error": {"message": str(message)}}:
            return message
    return None
