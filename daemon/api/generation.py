"""A generation's way through the door, the same in every dialect: fields, admission, events, and one ending."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Protocol

from aiohttp import web

from treadle.daemon.api.body import Json
from treadle.daemon.api.errors import GenerationError, error_body, status_of
from treadle.daemon.api.fields import Field, Table, anything, flag, integer, strings
from treadle.daemon.api.lacking import LACKING
from treadle.daemon.api.output import STREAM_HEADERS, dump, send_json, sse, write
from treadle.daemon.api.sampling import SAMPLING_FIELDS, build_sampling
from treadle.daemon.api.service import BULKY_BYTES, Service
from treadle.daemon.cluster.fleet import Fleet
from treadle.daemon.router import Ticket, UnavailableError
from treadle.workers.errors import TreadleError
from treadle.workers.protocol import Ending, Event, Request

MAX_STOPS = 256
MAX_STOP_CHARACTERS = 1024
LOGPROB_BYTES = 80  # about what one takes in JSON

GENERATION_FIELDS = (
    Field("model", anything),  # a daemon has one, and clients send any name
    Field("stream", flag, False),
    Field(
        "max_tokens", integer(-2, 2**63), -1, ("max_completion_tokens", "n_predict", "max_new_tokens", "num_predict")
    ),
    Field("stop", strings(MAX_STOPS, MAX_STOP_CHARACTERS), (), ("stopping_strings",)),
    Field("cache_prompt", flag, True),
    *SAMPLING_FIELDS,
    *LACKING,
)


class Reply(Protocol):
    """One request's answer in one dialect: either `whole`, or `opening`, any number of `piece`s and `closing`."""

    @property
    def request(self) -> Request: ...

    def opening(self) -> str: ...

    def piece(self, event: Event) -> str: ...

    def closing(self, answer: Event, ending: Ending, slot: int) -> str:
        """`answer` is every piece joined."""

    def whole(self, answer: Event, ending: Ending, slot: int) -> Json: ...


def build_request(service: Service, values: Json, prompt: tuple[int, ...], logprobs: int | None) -> Request:
    room = service.model.request_tokens - len(prompt)
    return Request(
        id=next(service.request_ids),
        prompt=prompt,
        max_tokens=room if values["max_tokens"] < 0 else min(values["max_tokens"], room),
        sampling=build_sampling(values, service.model.tokenizer),
        stops=values["stop"],
        logprobs=logprobs,
        cache_prompt=values["cache_prompt"],
    )


async def generate(
    service: Service, http: web.Request, table: Table, make_reply: Callable[[Service, Json], Reply]
) -> web.StreamResponse:
    """Whatever can be refused is refused before a header is sent."""
    reply, streamed = await service.prepare(http, table, lambda values: (make_reply(service, values), values["stream"]))
    with _admitted(service.fleet, reply.request, streamed) as inbox:
        return await (_stream if streamed else _whole)(service, http, reply, inbox)


class _Inbox:
    """A request's events. Putting one never waits for the client; the context bounds how many there can be."""

    ticket: Ticket

    def __init__(self, streamed: bool) -> None:
        self.events: list[Event] = []
        self._streamed = streamed
        self._taken = 0
        self._news = asyncio.Event()

    def put(self, event: Event) -> None:
        self.events.append(event)
        if self._streamed or event.ending:
            self._news.set()

    async def take(self) -> Event:
        """All that is new, as one event."""
        await self._news.wait()
        self._news.clear()
        start, self._taken = self._taken, len(self.events)
        return _joined(self.events[start:])


@contextmanager
def _admitted(fleet: Fleet, request: Request, streamed: bool) -> Iterator[_Inbox]:
    """The one path on which a request is let go. A disconnect takes it too, since that cancels the handler."""
    inbox = _Inbox(streamed)
    inbox.ticket = fleet.submit(request, inbox.put)
    try:
        yield inbox
    finally:
        fleet.cancel(request.id)


async def _whole(service: Service, http: web.Request, reply: Reply, inbox: _Inbox) -> web.StreamResponse:
    answer = await inbox.take()
    ending = answer.ending
    assert ending  # nothing else wakes an unstreamed inbox
    if error := _failure(inbox.ticket, ending):
        raise error
    slot = _slot(service, inbox.ticket)
    return await send_json(http, await _render(service, answer, lambda _: dump(reply.whole(answer, ending, slot))))


async def _stream(service: Service, http: web.Request, reply: Reply, inbox: _Inbox) -> web.StreamResponse:
    response = web.StreamResponse(headers=STREAM_HEADERS)
    await response.prepare(http)
    await write(http, response, reply.opening().encode())
    while True:
        event = await inbox.take()
        data = await _render(service, event, reply.piece) if event.text or event.tokens else b""
        if event.ending:
            break
        await write(http, response, data)
    if error := _failure(inbox.ticket, event.ending):
        last = sse(error_body(status_of(error), str(error)))
    else:
        last = reply.closing(_joined(inbox.events), event.ending, _slot(service, inbox.ticket))
    await write(http, response, data + last.encode())
    return response


async def _render(service: Service, event: Event, render: Callable[[Event], str]) -> bytes:
    size_bytes = len(event.logprobs) * (1 + len(event.logprobs[0].top)) * LOGPROB_BYTES if event.logprobs else 0
    if size_bytes > BULKY_BYTES:
        return await service.off_loop(size_bytes, lambda: render(event).encode())
    return render(event).encode()


def _joined(events: list[Event]) -> Event:
    if len(events) == 1:
        return events[0]
    return Event(
        events[-1].request_id,
        tuple(chain.from_iterable(each.tokens for each in events)),
        "".join(each.text for each in events),
        tuple(chain.from_iterable(each.logprobs for each in events)),
        events[-1].ending,
    )


def _failure(ticket: Ticket, ending: Ending) -> TreadleError | None:
    if ending.reason not in ("error", "cancelled"):
        return None
    return (UnavailableError if ticket.unserved else GenerationError)(ending.detail or "the request was cancelled")


def _slot(service: Service, ticket: Ticket) -> int:
    """As /slots numbers them."""
    assert ticket.lease
    worker_id, slot = ticket.lease
    return worker_id * service.fleet.config.slots + slot
