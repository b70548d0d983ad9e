"""The contract of a dialect, and the handler that serves every generation route through it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from aiohttp import web

from treadle.daemon.chat.prompt import ChatPrompt
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.shared_fields import GenerationFields
from treadle.daemon.fields.json_body import Json
from treadle.daemon.generation.builder import PreparedGeneration
from treadle.daemon.generation.request import GenerationRequest
from treadle.daemon.generation.request_group import Answer, IndexedEvent, RequestGroup
from treadle.daemon.http.body import answer_from_body, hold_pixels, parse_body
from treadle.daemon.http.errors import error_event, status_of
from treadle.daemon.http.request_context import CONTEXT, CallFailure, engine_client_of, run_job
from treadle.daemon.http.responses import STREAM_HEADERS, KeepAlive, dump_json, send_json, write
from treadle.daemon.http.routes import Route
from treadle.daemon.system.thread_pools import LARGE_JOB_BYTES, checkpoint
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.protocol.events import GenerationEvent

# Rough sizes in JSON, by which a large reply is formatted off the event loop.
LOGPROB_BYTES = 80
EVENT_BYTES = 800


class ReplyFormatter(ABC):
    """Formats the reply to one call, either whole or as a stream. The stream's methods return the text to send."""

    stream_content_type = "text/event-stream"

    @abstractmethod
    def whole_reply(self, answers: list[Answer]) -> Json | list[Json]: ...

    def stream_start(self) -> str:
        return ""

    @abstractmethod
    def stream_event(self, index: int, event: GenerationEvent, /) -> str:
        """For each event of the request at `index`, unless it holds nothing but the finish."""

    def stream_events(self, events: list[IndexedEvent]) -> str:
        """`stream_event` for those of these events that it is for."""
        return "".join(
            [
                self.stream_event(index, event)
                for index, event in events
                if event.text or event.tokens or not event.finish
            ]
        )

    @abstractmethod
    def stream_finish(self, answer: Answer) -> str:
        """For each request, after its last event."""

    def stream_end(self, answers: list[Answer]) -> str:
        return ""

    def stream_keep_alive(self) -> str:
        """For a stream that has been silent. It must be something that the dialect's clients count as activity."""
        return ": keep-alive\n\n"

    def stream_error(self, error: TreadleError, path: str) -> str:
        """For a stream that has failed, in place of its end."""
        return error_event(error, path)


class Dialect(Protocol):
    """One call to a generation route, parsed."""

    request: GenerationRequest

    def formatter(self, prepared: PreparedGeneration) -> ReplyFormatter: ...


@dataclass(frozen=True, slots=True)
class ReadyReply:
    """The reply to a call that asks for no generation."""

    body: Json


# Parses a body, off the event loop, or raises `FieldError`. Most dialects' classes are one.
CallParser = Callable[[Json, Deployment], Dialect | ReadyReply]


@dataclass(frozen=True, slots=True)
class _PreparedCall:
    generation: PreparedGeneration
    formatter: ReplyFormatter


class DialectClass(Protocol):
    """The class of a `Dialect` that needs only the body and the deployment."""

    @property
    def field_names(self) -> frozenset[str]:
        """Every field that the dialect reads or refuses."""

    def __call__(self, body: Json, deployment: Deployment) -> Dialect: ...


def generation_route(path: str, dialect: DialectClass) -> Route:
    return Route("POST", path, partial(serve_generation, dialect), dialect.field_names)


def token_count_route(path: str, field_names: frozenset[str], read_chat: Callable[[Json], ChatPrompt]) -> Route:
    """A route that says how many tokens a chat's prompt has."""
    return Route("POST", path, partial(serve_token_count, read_chat), field_names, model_use="description")


async def serve_generation(parse: CallParser, request: web.Request) -> web.StreamResponse:
    """Parse, submit and reply. Whatever can be refused is refused before a header is sent."""
    with request[CONTEXT].account.preparing_call():
        call = await _prepare(parse, request)
    if isinstance(call, ReadyReply):
        return web.json_response(call.body)
    hold_pixels(request, call.generation.requests)
    with engine_client_of(request).generate(call.generation, request[CONTEXT].caller) as group:
        if call.generation.source.stream:
            return await _send_stream(request, call.formatter, group)
        return await _send_whole(request, call.formatter, group)


async def serve_token_count(read_chat: Callable[[Json], ChatPrompt], request: web.Request) -> web.StreamResponse:
    client = engine_client_of(request)

    def count(body: Json) -> Json:
        tokens = client.count_tokens(read_chat(body), GenerationFields.parse(body).cache(), request[CONTEXT].caller)
        return {"object": "response.input_tokens", "input_tokens": tokens}

    return await answer_from_body(request, count)


async def _prepare(parse: CallParser, request: web.Request) -> _PreparedCall | ReadyReply:
    """Parse and tokenise off the event loop: in one job, except that grammars and images have other threads."""
    client = engine_client_of(request)
    context = request[CONTEXT]

    def prepare(parsed: Dialect) -> _PreparedCall:
        checkpoint()
        generation = client.prepare(parsed.request, request[CONTEXT].caller)
        return _PreparedCall(generation, parsed.formatter(generation))

    def parse_and_prepare(body: Json) -> _PreparedCall | Dialect | ReadyReply:
        parsed = parse(body, client.deployment)
        return parsed if isinstance(parsed, ReadyReply) or parsed.request.is_slow_to_prepare else prepare(parsed)

    result = await parse_body(request, parse_and_prepare)
    if isinstance(result, _PreparedCall | ReadyReply):
        return result
    pool = context.server.threads.images if result.request.has_images else context.server.threads.grammars
    return await pool.run(context.account, partial(prepare, result))


async def _send_whole(request: web.Request, formatter: ReplyFormatter, group: RequestGroup) -> web.StreamResponse:
    answers = await group.all_answers()
    events = [(answer.index, answer.event) for answer in answers]
    return await send_json(request, await _format(request, events, lambda: dump_json(formatter.whole_reply(answers))))


async def _send_stream(request: web.Request, formatter: ReplyFormatter, group: RequestGroup) -> web.StreamResponse:
    response = web.StreamResponse(headers=STREAM_HEADERS | {"Content-Type": formatter.stream_content_type})
    await response.prepare(request)
    await write(request, response, formatter.stream_start().encode())

    with KeepAlive(group.wake, formatter.stream_keep_alive) as keep_alive:
        while not group.is_done:
            data = b""
            try:
                events = await group.next_events()
                data = await _format(request, events, partial(formatter.stream_events, events))
                data += "".join(map(formatter.stream_finish, group.collect_answers(events))).encode()
                if group.is_done:
                    data += formatter.stream_end(await group.all_answers()).encode()
            except TreadleError as error:
                request[CONTEXT].failure = CallFailure(status_of(error), str(error))
                await write(request, response, data + formatter.stream_error(error, request.path).encode())
                break
            await write(request, response, keep_alive.data_or_filler(data))
    return response


async def _format(request: web.Request, events: list[IndexedEvent], format: Callable[[], str]) -> bytes:
    """Run `format`, off the event loop if these events will make a lot of JSON."""
    size_bytes = sum([EVENT_BYTES + LOGPROB_BYTES * event.logprob_entries for _, event in events])
    if size_bytes > LARGE_JOB_BYTES:
        return await run_job(request, size_bytes, lambda: format().encode())
    return format().encode()
