"""The contract of a dialect, and the handler that serves every generation route through it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from aiohttp import web

from treadle.daemon.chat.prompt import ChatPrompt
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.reply_formatter import ReplyFormatter, format_events
from treadle.daemon.dialects.reply_stream import send_stream
from treadle.daemon.dialects.shared_fields import GenerationFields
from treadle.daemon.fields.json_body import Json
from treadle.daemon.generation.builder import PreparedGeneration
from treadle.daemon.generation.request import GenerationRequest
from treadle.daemon.generation.request_group import RequestGroup
from treadle.daemon.http.body import answer_from_body, hold_pixels, parse_body
from treadle.daemon.http.request_context import CONTEXT, engine_client_of
from treadle.daemon.http.responses import dump_json, send_json
from treadle.daemon.http.routes import Route
from treadle.daemon.system.thread_pools import checkpoint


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
            return await send_stream(request, call.formatter, group)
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
    return await send_json(
        request, await format_events(request, events, lambda: dump_json(formatter.whole_reply(answers)))
    )
