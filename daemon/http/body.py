"""Reads a request's JSON body, within limits on its size and on the time that it takes to arrive."""

import asyncio
from collections.abc import Callable, Sequence
from math import inf
from typing import TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError

from treadle.daemon.fields.json_body import Json, decode_body, user_named_in
from treadle.daemon.http.content_encoding import ENCODINGS, inflate
from treadle.daemon.http.request_context import CONTEXT, run_job, takes_images
from treadle.daemon.http.responses import dump_json, send_json
from treadle.daemon.system.thread_pools import checkpoint
from treadle.workers.protocol.errors import InputError
from treadle.workers.protocol.requests import EngineRequest

T = TypeVar("T")

MAX_BODY_BYTES = 8 << 20
MAX_IMAGE_BODY_BYTES = 48 << 20  # if any model takes images. Only the body itself says which model it is for
UPLOAD_SECONDS = 60
_READ_ON_EVERY_ROUTE = frozenset({"model", "user", "safety_identifier"})


async def parse_body(request: web.Request, parse: Callable[[Json], T], may_be_empty: bool = False) -> T:
    """Decode the body and hand it to `parse`, both off the event loop.

    The content type is not consulted, since curl's default names a form.
    """
    context = request[CONTEXT]
    known_names = context.route.field_names | _READ_ON_EVERY_ROUTE if context.route else frozenset()
    raw = await read_body(request)

    def job() -> T:
        body = {} if may_be_empty and not raw else decode_body(raw)
        names = body.keys() | body["options"] if isinstance(body.get("options"), dict) else body.keys()  # Ollama's
        context.server.unknown_fields.note(names - known_names)
        context.caller.name_user(user_named_in(body))
        checkpoint()
        return parse(body)

    return await run_job(request, len(raw), job)


async def read_body(request: web.Request) -> bytes:
    """The body's bytes. They are read once, when the ledger has room for them."""
    context = request[CONTEXT]
    if context.raw_body is None:
        is_small = (request.content_length or inf) <= MAX_BODY_BYTES and "Content-Encoding" not in request.headers
        max_bytes = MAX_IMAGE_BODY_BYTES if not is_small and takes_images(request) else MAX_BODY_BYTES
        context.raw_body = await context.server.bodies.read(
            context.account, _max_size(request, max_bytes), lambda: _read(request, max_bytes), context.held
        )
    return context.raw_body


def _max_size(request: web.Request, max_bytes: int) -> int:
    """The most bytes that reading the body can give, by the request's headers."""
    declared_bytes = request.content_length
    if not request.body_exists or (declared_bytes or 0) > max_bytes:  # An oversized body is never read.
        return 0
    if declared_bytes is None or "Content-Encoding" in request.headers:
        return max_bytes
    return declared_bytes


async def answer_from_body(request: web.Request, answer: Callable[[Json], Json]) -> web.StreamResponse:
    """Reply with the JSON that `answer` makes of the body, off the event loop. It is for routes that need no slot."""
    return await send_json(request, await parse_body(request, lambda body: dump_json(answer(body)).encode()))


async def _read(request: web.Request, max_bytes: int) -> bytes:
    """The body's bytes, inflated if it is compressed."""
    encoding = request.headers.get("Content-Encoding", "").strip().lower()
    if encoding not in ("", "identity", *ENCODINGS):
        raise web.HTTPUnsupportedMediaType
    if (request.content_length or 0) > max_bytes:
        raise web.HTTPRequestEntityTooLarge(max_bytes, request.content_length or 0)
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            raw = await (request.clone(client_max_size=max_bytes) if max_bytes > MAX_BODY_BYTES else request).read()
    except TimeoutError:
        raise web.HTTPRequestTimeout from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise InputError("the body is cut short") from None
    if encoding not in ENCODINGS or not raw:
        return raw
    body = await run_job(request, len(raw), lambda: inflate(raw, encoding, max_bytes))
    if len(body) > max_bytes:
        raise web.HTTPRequestEntityTooLarge(max_bytes, len(body))
    return body


def hold_pixels(request: web.Request, requests: Sequence[EngineRequest]) -> None:
    """Count a call's resized images until it ends, or refuse it. All its requests share them."""
    context = request[CONTEXT]
    images = requests[0].images if requests else ()
    if pixel_bytes := sum(len(span.pixels) for span in images):
        context.server.bodies.hold_pixels(context.account, pixel_bytes, context.held)
