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

from treadle.daemon.loadtest.driver import SLOW_BYTES, Job, Sample, read_up_to, stream
from treadle.daemon.loadtest.filler import Filler, calibrated
from treadle.daemon.loadtest.settings import Json, Load
from treadle.daemon.terminal.client import KEY_HINT, Client
from treadle.daemon.terminal.screen import harmless
from treadle.workers.protocol.errors import TreadleError

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USER_LEAD, SYSTEM_LEAD = "Continue:", "Notes:"  # filler follows a fixed start, which no template can trim
OPTIONAL_FIELDS = ("stream_options", "ignore_eos", "min_tokens", "seed")
REFUSALS = ("http_400", "http_404", "http_405", "http_422", "http_500", "http_501")
ASK_SECONDS = 15
MAX_REPLY_BYTES, MESSAGE_CHARACTERS, SLOW_BUFFER_BYTES = 4 << 20, 300, 4096


def messages(user: str, system: str | None = None) -> list[Json]:
    opening = [] if system is None else [{"role": "system", "content": SYSTEM_LEAD + system}]
    return [*opening, {"role": "user", "content": USER_LEAD + user}]


class Target:
    def __init__(self, url: str, api_key: str | None = None, model: str | None = None) -> None:
        self.url, self.model, self._api_key = Client(url, api_key).url, model, api_key
        self.route, self.limit_field = CHAT, "max_tokens"
        self.fields: list[str] = []  # those of OPTIONAL_FIELDS that it takes
        self.calibration = "none"
        self.filler = Filler()
        self.overhead_tokens = {False: 0, True: 0}  # of a prompt with no filler, by whether it has a system message
        self.warnings: list[str] = []
        self._trial_seconds = Load.timeout_seconds

    def connector(self, is_slow: bool) -> aiohttp.BaseConnector:
        # A connection for each request: one that the server closed while it lay idle would be counted as an error.
        return aiohttp.TCPConnector(limit=0, force_close=True, socket_factory=_narrow_socket if is_slow else None)

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        async with self._new_session(False) as self._session, self._new_session(True) as self._slow_session:
            yield

    async def send(self, job: Job, sample: Sample, timeout_seconds: float, may_dawdle: Callable[[], bool]) -> str:
        body: Json = {self.limit_field: job.output_tokens} | job.body | {"stream": True}
        if self.model is not None:
            body["model"] = self.model
        if "stream_options" in self.fields:
            body["stream_options"] = {"include_usage": True}
        if "seed" not in self.fields:
            body.pop("seed", None)
        for name, value in (("ignore_eos", True), ("min_tokens", job.output_tokens)):
            if job.is_exact and name in self.fields:
                body.setdefault(name, value)
        if self.route == COMPLETIONS and "messages" in body:
            body["prompt"] = "\n".join(str(each.get("content")) for each in body.pop("messages"))
        url = self.url + (CHAT if "messages" in body else COMPLETIONS)
        session = self._slow_session if job.is_slow else self._session
        answer = await stream(session, url, body, job, sample, timeout_seconds, may_dawdle)
        sample.message = sample.message and self._shown(sample.message)
        return answer

    async def discover(self, timeout_seconds: float) -> None:
        """Tries short requests, since servers differ in what they refuse."""
        self._trial_seconds = timeout_seconds
        if self.model is None:
            match await self._ask("/v1/models"):
                case {"data": [{"id": str(name)}, *_]}:
                    self.model = name
        refusals = []
        for route, limit_field in ((CHAT, "max_tokens"), (CHAT, "max_completion_tokens"), (COMPLETIONS, "max_tokens")):
            self.route, self.limit_field = route, limit_field
            refusals.append(await self._try())
            if refusals[-1].cause not in REFUSALS:
                break
        if refusals[-1].cause:
            hint = KEY_HINT * (refusals[0].cause in ("http_401", "http_403"))
            raise TreadleError(f"{self.url} failed a first request ({refusals[0].cause}): {refusals[0].message}{hint}")
        if self.route == COMPLETIONS:
            self.warnings.append(f"It refuses chats ({refusals[0].message}), so it gets them as plain prompts.")
        for name in OPTIONAL_FIELDS:
            self.fields.append(name)
            if (await self._try()).cause in REFUSALS:
                self.fields.pop()

    async def calibrate(self, has_system: bool) -> None:
        for name, count in (("tokenize", self._tokenized), ("usage", self._used)):
            with suppress(LookupError):
                self.filler, self.calibration = await calibrated(count), name
                break
        try:
            self.overhead_tokens[False] = await self._used("")
            if has_system:
                self.overhead_tokens[True] = await self._used("", "")
        except LookupError:
            guess = "words, not tokens" if self.calibration == "none" else "without the chat template"
            self.warnings.append(f"It did not count a trial prompt's tokens, so prompt lengths are in {guess}.")

    async def check_guidance(self) -> None:
        if not (await self._try({"cfg_scale": "not a number"})).cause:
            self.warnings.append("It takes any value as cfg_scale, so it most likely ignores guidance.")

    def describe(self) -> Json:
        return {
            "url": self.url,
            "model": self.model and self._shown(self.model),
            "route": self.route,
            "fields": [self.limit_field, *self.fields],
            "calibration": self.calibration,
        }

    async def _try(self, body: Json | None = None) -> Sample:
        sample = Sample("trial", 0)
        job = Job({"messages": messages(""), "seed": 1} | (body or {}), 1, "trial")
        await self.send(job, sample, self._trial_seconds, lambda: False)
        return sample

    async def _used(self, user: str, system: str | None = None) -> int:
        if not (tokens := (await self._try({"messages": messages(user, system)})).prompt_tokens):
            raise LookupError
        return tokens

    async def _tokenized(self, user: str) -> int:
        text = USER_LEAD + user  # llama-server reads `content`, and vLLM `prompt`
        match await self._ask("/tokenize", {"content": text, "prompt": text, "model": self.model}):
            case {"tokens": [_, *_] as tokens}:
                return len(tokens)
        raise LookupError

    async def _ask(self, path: str, body: Json | None = None) -> Any:
        """None for any failure: these routes are optional."""
        method = "GET" if body is None else "POST"
        with suppress(aiohttp.ClientError, OSError, ValueError, RecursionError):
            async with (
                asyncio.timeout(min(ASK_SECONDS, self._trial_seconds)),
                self._session.request(method, self.url + path, json=body, allow_redirects=False) as response,
            ):
                return json.loads(await read_up_to(response, MAX_REPLY_BYTES)) if response.status == 200 else None
        return None

    def _new_session(self, is_slow: bool) -> aiohttp.ClientSession:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        return aiohttp.ClientSession(
            connector=self.connector(is_slow),
            headers=headers | ({"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=SLOW_BYTES if is_slow else 1 << 16,
        )

    def _shown(self, text: str) -> str:
        """The server's words, as one line that is safe to print and to share."""
        if key := self._api_key:
            escaped = json.dumps(key)[1:-1]
            spellings = escaped.replace("/", "\\/"), escaped, html.escape(key), quote(key, safe=""), key
            text = re.sub("|".join(map(re.escape, spellings)), "[key]", text)
        line = harmless(" ".join(text.split())[:MESSAGE_CHARACTERS])
        return "".join(each if each.isprintable() else "?" for each in line)  # such as a mark that reverses the line


def _narrow_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Or the kernel would take a whole answer on a slow reader's behalf."""
    narrow = socket.socket(*address[:3])
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SLOW_BUFFER_BYTES)
    return narrow
