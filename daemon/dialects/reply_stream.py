"""Sends a call's events to its client as they come, in its dialect's format."""

import asyncio
from functools import partial
from json.encoder import encode_basestring_ascii

from aiohttp import web

from treadle.daemon.dialects.reply_formatter import ReplyFormatter, TextChunkTemplate, format_events
from treadle.daemon.generation.request_group import RequestGroup
from treadle.daemon.http.direct_writer import DirectWriter
from treadle.daemon.http.errors import status_of
from treadle.daemon.http.request_context import CONTEXT, CallFailure
from treadle.daemon.http.responses import STREAM_HEADERS, write
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.protocol.events import GenerationEvent

KEEP_ALIVE_SECONDS = 10.0  # A stream is silent for less than twice this. Proxies give up at 30 or 60.


async def send_stream(request: web.Request, formatter: ReplyFormatter, group: RequestGroup) -> web.StreamResponse:
    response = web.StreamResponse(headers=STREAM_HEADERS | {"Content-Type": formatter.stream_content_type})
    await response.prepare(request)
    await write(request, response, formatter.stream_start().encode())
    await _ReplyStream(request, response, formatter, group).send_events()
    return response


class _ReplyStream:
    """The events of one streamed reply.

    While the handler's task waits and the client keeps up, plain tokens are written as they arrive. The task wakes for
    all else: logprobs, progress, a finish, a keep-alive and a slow client.
    """

    def __init__(
        self, request: web.Request, response: web.StreamResponse, formatter: ReplyFormatter, group: RequestGroup
    ) -> None:
        self._request = request
        self._response = response
        self._formatter = formatter
        self._group = group
        self._writer = DirectWriter(request, request[CONTEXT].server.direct_writes)
        self._templates: dict[int, TextChunkTemplate | None] = {}  # by the request's index
        self._failure: Exception | None = None  # of the formatter, while the task waited
        self._has_task_written = False  # since the timer last fired
        self._is_keep_alive_due = False

    async def send_events(self) -> None:
        """Send every event and the stream's end, or the error that takes their place."""
        self._start_timer()
        try:
            while not self._group.is_done:
                if not await self._send_next_events():
                    break
        finally:
            self._timer.cancel()
            self._writer.flush()

    async def _send_next_events(self) -> bool:
        """Wait for events that the task must send, and send them. Returns False if the call has failed."""
        request, formatter, group = self._request, self._formatter, self._group
        data = b""
        try:
            events = await group.next_events(self._send_plain_tokens)
            self._writer.flush()
            if self._failure:
                raise self._failure
            data = await format_events(request, events, partial(formatter.stream_events, events))
            data += "".join(map(formatter.stream_finish, group.collect_answers(events))).encode()
            if group.is_done:
                data += formatter.stream_end(await group.all_answers()).encode()
        except TreadleError as error:
            request[CONTEXT].failure = CallFailure(status_of(error), str(error))
            await write(request, self._response, data + formatter.stream_error(error, request.path).encode())
            return False
        if data:
            self._has_task_written = True
        elif self._is_keep_alive_due:
            data = formatter.stream_keep_alive().encode()
        self._is_keep_alive_due = False
        await write(request, self._response, data)
        return True

    def _send_plain_tokens(self, index: int, event: GenerationEvent) -> bool:
        """The group's `EventShortcut`. It runs within the router, which a formatter's failure must not disturb."""
        if self._failure or not self._writer.is_drained:
            return False
        if template := self._templates.get(index):
            if event.text:
                self._writer.add(f"{template.before}{encode_basestring_ascii(event.text)}{template.after}")
            return True
        try:
            self._writer.add(self._formatter.stream_event(index, event))
            self._templates[index] = self._formatter.text_template(index)
        except Exception as failure:
            self._failure = failure
            return False
        return True

    def _start_timer(self) -> None:
        """Start the keep-alive timer. One runs for the whole stream, so that a token sets none."""
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        if not (self._has_task_written or self._writer.has_written):
            self._is_keep_alive_due = True
            self._group.wake()
        self._has_task_written = self._writer.has_written = False
        self._start_timer()
