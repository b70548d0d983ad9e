"""A daemon's routes, called one at a time. Calls block, so Ctrl-C lands in them and closes the connection."""

import http.client
import json
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

from treadle.workers.protocol.errors import TreadleError

Json = dict[str, Any]

CONNECT_SECONDS = 10
KEY_HINT = "; check --api-key, since TREADLE_API_KEY is sent to no --url"
MAX_REPLY_BYTES = 64 << 20  # of a whole reply, or of one event


class RefusalError(TreadleError):
    """The daemon is there, and said no."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
                raise ValueError
            self._host, self._port = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            raise TreadleError("--url must be like http://127.0.0.1:8080, with no user or password") from None
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise TreadleError("--api-key must be printable ASCII")
        self._connection = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._prefix = parts.path.rstrip("/").removesuffix("/v1")  # people paste the base URL of OpenAI's clients
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        self.url = f"{parts.scheme}://{parts.netloc}{self._prefix}"

    def ask(self, path: str, body: Json | None = None) -> Json:
        with self._response(path, body) as response:
            with self._connected():
                raw = response.read(MAX_REPLY_BYTES)
            return self._decode(raw)

    def stream(self, path: str, body: Json) -> Generator[Json, None, None]:
        with self._response(path, body | {"stream": True}) as response:
            while True:
                with self._connected():
                    line = response.readline(MAX_REPLY_BYTES)
                if not line:
                    return
                if line.startswith(b"data: {"):
                    event = self._decode(line[6:])
                    if "error" in event:
                        raise RefusalError(500, _message(event) or "the answer failed")
                    yield event

    def tokenize(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]:
        body = {"content": text, "add_special": add_special, "parse_special": parse_special}
        return list(self.ask("/tokenize", body)["tokens"]) if text or add_special else []

    def detokenize(self, tokens: list[int]) -> str:
        return str(self.ask("/detokenize", {"tokens": tokens})["content"]) if tokens else ""

    @contextmanager
    def _response(self, path: str, body: Json | None) -> Iterator[http.client.HTTPResponse]:
        with self._connected():
            connection = self._connection(self._host, self._port, timeout=CONNECT_SECONDS)
        with closing(connection):
            with self._connected():
                connection.connect()
                connection.sock.settimeout(None)  # a queue or a long prompt takes as long as it takes
                data = None if body is None else json.dumps(body).encode()
                connection.request("GET" if body is None else "POST", self._prefix + path, data, self._headers)
                response = connection.getresponse()
                complaint = None if response.status == 200 else response.read(1 << 16)
            with response:
                if complaint is not None:
                    raise self._refusal(response, complaint)
                yield response

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            raise TreadleError(f"cannot talk to a daemon at {self.url}: {cause}") from None

    def _decode(self, raw: bytes) -> Json:
        if (found := _json_object(raw)) is None:
            raise TreadleError(f"{self.url} does not answer as a Treadle daemon does")
        return found

    def _refusal(self, response: http.client.HTTPResponse, raw: bytes) -> RefusalError:
        message = _message(_json_object(raw)) or f"{self.url} answered {response.status} {response.reason}"
        return RefusalError(response.status, message + KEY_HINT * (response.status in (401, 403)))


def _json_object(raw: bytes) -> Json | None:
    try:
        found = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _message(body: Json | None) -> str | None:
    match body:
        case {"error": {"message": str(message)}}:
            return message
    return None
