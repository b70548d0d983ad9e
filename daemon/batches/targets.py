"""What answers a batch's lines: the command's own workers, or a running daemon."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic
from typing import Protocol

import aiohttp

from treadle.daemon.batches.input_file import BatchLine
from treadle.daemon.batches.output_file import LineReply, result_id
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.http.error_shapes import ErrorReport
from treadle.daemon.http.errors import status_of
from treadle.daemon.http.request_log import ID_HEADER
from treadle.daemon.http.responses import dump_plain
from treadle.daemon.offline.offline_daemon import OfflineDaemon, running_offline
from treadle.daemon.registry.registered_model import CANNOT_BE_LOADED
from treadle.daemon.registry.services import Reporter
from treadle.daemon.settings.catalogue import Catalogue
from treadle.daemon.settings.serve import ServeSettings
from treadle.daemon.terminal.client import CONNECT_TIMEOUT_SECONDS, DaemonClient
from treadle.workers.protocol.errors import TreadleError

log = logging.getLogger(__name__)

REMOTE_CALLS = 64
RETRY_SECONDS = 1.0
PATIENCE_SECONDS = 300  # for which every line may be put off, before the run stops
_UNAVAILABLE = 503
_BUSY_STATUSES = (429, 502, _UNAVAILABLE, 504)  # These say nothing of the line, so it is sent again.
_FATAL_STATUSES = (301, 302, 307, 308, 401, 403)  # Every line would get these.


class BatchTarget(Protocol):
    @property
    def useful_calls(self) -> int:
        """How many lines to send at once, unless --concurrency says."""

    async def send(self, line: BatchLine) -> LineReply: ...


class OwnWorkers:
    """The `BatchTarget` whose workers the command starts, here or on a cluster."""

    def __init__(self, daemon: OfflineDaemon) -> None:
        self.useful_calls = daemon.useful_calls
        self._daemon = daemon

    async def send(self, line: BatchLine) -> LineReply:
        try:
            return LineReply(200, await self._daemon.call(line.path, line.body, result_id(line)))
        except FieldError as error:
            return LineReply.of_error(ErrorReport(status_of(error), str(error), error.field, error.details))
        except TreadleError as error:
            return LineReply.of_error(ErrorReport(status_of(error), str(error)))
        except Exception:
            log.exception("line %d failed", line.number)
            return LineReply.of_error(ErrorReport(500, "Treadle failed on this line; its log has the cause"))


class RemoteDaemon:
    """The `BatchTarget` of --url."""

    useful_calls = REMOTE_CALLS

    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self._url = url
        self._session = session

    async def send(self, line: BatchLine) -> LineReply:
        headers = {ID_HEADER: result_id(line)}
        try:
            request = self._session.post(self._url + line.path, data=line.body, headers=headers, allow_redirects=False)
            async with request as response:
                raw = await response.read()
            wait = response.headers.get("Retry-After", "")
            if response.status == 429 and wait.isdecimal() and float(wait) > PATIENCE_SECONDS:
                raise TreadleError(f"the key has used up a quota or a rate limit, for another {wait:.12} s")
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = f"cannot talk to a daemon at {self._url}: {str(error) or type(error).__name__}"
            return LineReply.of_error(ErrorReport(_UNAVAILABLE, cause))
        try:
            return LineReply(response.status, dump_plain(json.loads(raw)))
        except (ValueError, RecursionError):  # It is a proxy's page.
            status = _UNAVAILABLE if response.status == 200 else response.status
            return LineReply.of_error(ErrorReport(status, f"{self._url} answered {response.status}, and not in JSON"))


class PatientSender:
    """Sends lines until each gets a reply of its own. A target that is busy or away must not turn into error lines."""

    def __init__(self, target: BatchTarget) -> None:
        self._target = target
        self._put_off_since: float | None = None  # None if the last reply to any line was its own
        self._sent_at: dict[int, float] = {}  # of the lines that await a reply, by their numbers

    async def send(self, line: BatchLine) -> LineReply:
        """Raises `TreadleError` if the run cannot go on."""
        while _is_not_its_own(reply := await self._send_once(line)):
            assert reply.error
            if reply.status in _FATAL_STATUSES:
                raise TreadleError(f"line {line.number} got the status {reply.status}: {reply.error['message']}")
            now = monotonic()
            is_answering = any(now - sent_at > RETRY_SECONDS for sent_at in self._sent_at.values())
            self._put_off_since = now if is_answering else self._put_off_since or now
            if now - self._put_off_since >= PATIENCE_SECONDS:
                raise TreadleError(f"no line has been answered for {PATIENCE_SECONDS} s: {reply.error['message']}")
            await asyncio.sleep(RETRY_SECONDS)
        self._put_off_since = None
        return reply

    async def _send_once(self, line: BatchLine) -> LineReply:
        self._sent_at[line.number] = monotonic()
        try:
            return await self._target.send(line)
        finally:
            del self._sent_at[line.number]


def _is_not_its_own(reply: LineReply) -> bool:
    """Whether a reply says nothing of its line. That its model cannot be loaded does, since other models can."""
    if reply.status not in (*_BUSY_STATUSES, *_FATAL_STATUSES):
        return False
    assert reply.error
    return CANNOT_BE_LOADED not in reply.error["message"]


@asynccontextmanager
async def own_workers(settings: ServeSettings, catalogue: Catalogue, reporter: Reporter) -> AsyncIterator[BatchTarget]:
    async with running_offline(settings, catalogue, reporter) as daemon:
        yield OwnWorkers(daemon)


@asynccontextmanager
async def remote_daemon(url: str, api_key: str | None) -> AsyncIterator[BatchTarget]:
    """Raises `TreadleError` at once if no daemon is there, so that a mistyped address is not waited for."""
    client = DaemonClient(url, api_key)
    await asyncio.to_thread(client.request_json, "/livez")
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_SECONDS)  # An answer takes as long as it takes.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers, timeout=timeout) as http:
        yield RemoteDaemon(client.url, http)
