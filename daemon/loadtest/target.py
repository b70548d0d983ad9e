"""A server under test: how to reach it, which fields it takes, and how it counts tokens."""

import asyncio
import html
import json
import re
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import quote

import aiohttp

from treadle.daemon.loadtest.bottleneck import Totals, read_totals
from treadle.daemon.loadtest.driver import SLOW_READ_BYTES, BenchRequest, BenchResult, read_up_to, stream_request
from treadle.daemon.loadtest.filler import FillerText, calibrate_filler
from treadle.daemon.loadtest.settings import Json, Load
from treadle.daemon.terminal.client import KEY_HINT, DaemonClient
from treadle.daemon.terminal.screen import replace_control_codes
from treadle.workers.protocol.errors import TreadleError

CHAT_ROUTE = "/v1/chat/completions"
COMPLETIONS_ROUTE = "/v1/completions"
# The routes to try, in order, each with the field that limits an answer's length.
ROUTE_CANDIDATES = (
    (CHAT_ROUTE, "max_tokens"),
    (CHAT_ROUTE, "max_completion_tokens"),
    (COMPLETIONS_ROUTE, "max_tokens"),
)
OPTIONAL_FIELDS = ("stream_options", "ignore_eos", "min_tokens", "seed")
# The errors by which servers say that they do not know a route or a field.
UNSUPPORTED_CAUSES = ("http_400", "http_404", "http_405", "http_422", "http_500", "http_501")
# Filler follows a fixed start, so that no chat template can trim its first space.
USER_LEAD = "Continue:"
SYSTEM_LEAD = "Notes:"
OPTIONAL_ROUTE_TIMEOUT_SECONDS = 15
MAX_REPLY_BYTES = 4 << 20
MAX_MESSAGE_CHARACTERS = 300
SLOW_SOCKET_BUFFER_BYTES = 4096


def chat_messages(user: str, system: str | None = None) -> list[Json]:
    """A user's message with this filler text, after a system message if there is filler for one."""
    opening = [] if system is None else [{"role": "system", "content": SYSTEM_LEAD + system}]
    return [*opening, {"role": "user", "content": USER_LEAD + user}]


class TargetServer:
    """One server under test. Inside `connected`, call `discover` and `calibrate` first, and then `send`."""

    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        self.url = DaemonClient(url, api_key).url  # which checks both
        self.model = model
        self.route = CHAT_ROUTE
        self.limit_field = "max_tokens"
        self.accepted_fields: list[str] = []  # of OPTIONAL_FIELDS
        self.calibration = "none"  # how the filler was measured: "tokenize", "usage" or "none"
        self.filler = FillerText()
        self.overhead_tokens = {False: 0, True: 0}  # of a prompt with no filler, by whether it has a system message
        self.warnings: list[str] = []
        self._api_key = api_key
        self._probe_timeout_seconds = Load.timeout_seconds

    def connector(self, is_slow: bool) -> aiohttp.BaseConnector:
        """Opens a connection for each request, since an idle connection that the server closed would fail a request."""
        socket_factory = _small_buffer_socket if is_slow else None
        return aiohttp.TCPConnector(limit=0, force_close=True, socket_factory=socket_factory)

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Holds the HTTP sessions open: one for ordinary clients, and one for slow readers."""
        async with (
            self._new_session(is_slow=False) as self._session,
            self._new_session(is_slow=True) as self._slow_session,
        ):
            yield

    async def send(
        self, request: BenchRequest, result: BenchResult, timeout_seconds: float, may_read_slowly: Callable[[], bool]
    ) -> str:
        """Streams a request and fills in `result`. Returns the answer's text, if another turn needs it."""
        body = self._body_for(request)
        url = self.url + (CHAT_ROUTE if "messages" in body else COMPLETIONS_ROUTE)
        session = self._slow_session if request.is_slow else self._session
        answer = await stream_request(session, url, body, request, result, timeout_seconds, may_read_slowly)
        if result.error_message:
            result.error_message = self._sanitise(result.error_message)
        return answer

    async def discover(self, timeout_seconds: float) -> None:
        """Finds the model, the route and the optional fields by short requests, since servers differ in all three."""
        self._probe_timeout_seconds = timeout_seconds
        if self.model is None:
            match await self._call_optional_route("/v1/models"):
                case {"data": [{"id": str(name)}, *_]}:
                    self.model = name
        await self._discover_route()
        for name in OPTIONAL_FIELDS:
            self.accepted_fields.append(name)
            probe = await self._probe()
            if probe.error_cause in UNSUPPORTED_CAUSES:
                self.accepted_fields.pop()

    async def calibrate(self, has_system: bool) -> None:
        """Measures the filler's words and the chat template, so that prompts have the lengths that are asked for."""
        for method, count_tokens in (("tokenize", self._count_by_tokenize), ("usage", self._count_by_usage)):
            with suppress(LookupError):
                self.filler = await calibrate_filler(count_tokens)
                self.calibration = method
                break
        try:
            self.overhead_tokens[False] = await self._count_by_usage("")
            if has_system:
                self.overhead_tokens[True] = await self._count_by_usage("", system="")
        except LookupError:
            unit = "words, not tokens" if self.calibration == "none" else "without the chat template"
            self.warnings.append(f"It did not count a trial prompt's tokens, so prompt lengths are in {unit}.")

    async def check_guidance(self) -> None:
        """Warns if the server seems to ignore classifier-free guidance."""
        probe = await self._probe({"cfg_scale": "not a number"})
        if not probe.error_cause:
            self.warnings.append("It takes any value as cfg_scale, so it most likely ignores guidance.")

    async def time_totals(self) -> Totals | None:
        """Where requests' time has gone so far. None unless it is Treadle, and the key may read its metrics."""
        return read_totals((await self._fetch_optional("/metrics")).decode(errors="replace"))

    def describe(self) -> Json:
        """What was found out about the server, for the report."""
        return {
            "url": self.url,
            "model": self.model and self._sanitise(self.model),
            "route": self.route,
            "fields": [self.limit_field, *self.accepted_fields],
            "calibration": self.calibration,
        }

    def _body_for(self, request: BenchRequest) -> Json:
        """A request's body in the form that this server takes."""
        body: Json = {self.limit_field: request.output_tokens} | request.body | {"stream": True}
        if self.model is not None:
            body["model"] = self.model
        if "stream_options" in self.accepted_fields:
            body["stream_options"] = {"include_usage": True}
        if "seed" not in self.accepted_fields:
            body.pop("seed", None)
        if request.has_exact_length and "ignore_eos" in self.accepted_fields:
            body.setdefault("ignore_eos", True)
        if request.has_exact_length and "min_tokens" in self.accepted_fields:
            body.setdefault("min_tokens", request.output_tokens)
        if self.route == COMPLETIONS_ROUTE and "messages" in body:
            body["prompt"] = "\n".join(str(message.get("content")) for message in body.pop("messages"))
        return body

    async def _discover_route(self) -> None:
        """Settles on the first of ROUTE_CANDIDATES that the server knows. Raises if it fails, or none is known."""
        probes = []
        for route, limit_field in ROUTE_CANDIDATES:
            self.route = route
            self.limit_field = limit_field
            probes.append(await self._probe())
            if probes[-1].error_cause not in UNSUPPORTED_CAUSES:
                break
        first = probes[0]
        if probes[-1].error_cause:
            hint = KEY_HINT if first.error_cause in ("http_401", "http_403") else ""
            raise TreadleError(f"{self.url} failed a first request ({first.error_cause}): {first.error_message}{hint}")
        if self.route == COMPLETIONS_ROUTE:
            self.warnings.append(f"It refuses chats ({first.error_message}), so it gets them as plain prompts.")

    async def _probe(self, fields: Json | None = None) -> BenchResult:
        """Asks for one token, with these fields added."""
        body = {"messages": chat_messages(""), "seed": 1} | (fields or {})
        request = BenchRequest(body, output_tokens=1, group="probe")
        result = BenchResult(request.group, due_at=0)
        await self.send(request, result, self._probe_timeout_seconds, may_read_slowly=lambda: False)
        return result

    async def _count_by_usage(self, user: str, system: str | None = None) -> int:
        """A chat's prompt tokens, from the usage of an answer. Raises LookupError if the server gives none."""
        probe = await self._probe({"messages": chat_messages(user, system)})
        if not probe.prompt_tokens:
            raise LookupError
        return probe.prompt_tokens

    async def _count_by_tokenize(self, user: str) -> int:
        """A message's tokens, from /tokenize. Raises LookupError if the server has no such route."""
        text = USER_LEAD + user
        body = {"content": text, "prompt": text, "model": self.model}  # llama-server reads `content`, and vLLM `prompt`
        match await self._call_optional_route("/tokenize", body):
            case {"tokens": [_, *_] as tokens}:
                return len(tokens)
        raise LookupError

    async def _call_optional_route(self, path: str, body: Json | None = None) -> Any:
        """The JSON reply of a route that a server need not have, or None after any failure."""
        with suppress(ValueError, RecursionError):
            return json.loads(await self._fetch_optional(path, body))
        return None

    async def _fetch_optional(self, path: str, body: Json | None = None) -> bytes:
        method = "GET" if body is None else "POST"
        with suppress(aiohttp.ClientError, OSError, ValueError):
            async with (
                asyncio.timeout(min(OPTIONAL_ROUTE_TIMEOUT_SECONDS, self._probe_timeout_seconds)),
                self._session.request(method, self.url + path, json=body, allow_redirects=False) as response,
            ):
                if response.status == 200:
                    return await read_up_to(response, MAX_REPLY_BYTES)
        return b""

    def _new_session(self, is_slow: bool) -> aiohttp.ClientSession:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        return aiohttp.ClientSession(
            connector=self.connector(is_slow),
            headers=headers,
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=SLOW_READ_BYTES if is_slow else 1 << 16,
        )

    def _sanitise(self, text: str) -> str:
        """Makes a server's words into one line that is safe to print and to share: no API key, and no control code."""
        if key := self._api_key:
            in_json = json.dumps(key)[1:-1]
            spellings = in_json.replace("/", "\\/"), in_json, html.escape(key), quote(key, safe=""), key
            text = re.sub("|".join(map(re.escape, spellings)), "[key]", text)
        line = replace_control_codes(" ".join(text.split())[:MAX_MESSAGE_CHARACTERS])
        # Unicode has more that cannot be printed, such as a mark that reverses the line.
        return "".join(character if character.isprintable() else "?" for character in line)


def _small_buffer_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A socket for a slow reader. With the usual buffer, the kernel would take a whole answer on its behalf."""
    family, kind, protocol, *_ = address
    connection = socket.socket(family, kind, protocol)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SLOW_SOCKET_BUFFER_BYTES)
    return connection
