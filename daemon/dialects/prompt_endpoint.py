"""The contract and the handler of calls that compute prompts and generate nothing, such as embeddings."""

import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from aiohttp import web

from treadle.daemon.fields.json_body import Json
from treadle.daemon.generation.caller import Caller
from treadle.daemon.generation.engine_client import EngineClient
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.body import hold_pixels, parse_body
from treadle.daemon.http.request_context import CONTEXT, engine_client_of, run_job
from treadle.daemon.http.responses import dump_json, send_json
from treadle.daemon.http.routes import Route
from treadle.workers.protocol.requests import EngineRequest


class PromptCall(Protocol):
    """One such call, parsed and tokenised."""

    requests: list[EngineRequest]

    def reply(self, answers: list[Answer], seconds: float) -> object:
        """What `dump_json` makes the reply of. `seconds` is how long the call has taken."""

    def reply_bytes(self, answers: list[Answer]) -> int:
        """About how large that JSON will be."""


# Parses and tokenises a body, off the event loop, or raises `TreadleError`. A `PromptCall`'s class is one.
PromptCallParser = Callable[[Json, EngineClient, Caller], PromptCall]


def prompt_route(path: str, parse: PromptCallParser, field_names: frozenset[str]) -> Route:
    return Route("POST", path, partial(_serve_prompt_call, parse), field_names)


async def _serve_prompt_call(parse: PromptCallParser, request: web.Request) -> web.StreamResponse:
    client = engine_client_of(request)
    context = request[CONTEXT]
    with context.account.preparing_call():
        call = await parse_body(request, lambda body: parse(body, client, context.caller))
    hold_pixels(request, call.requests)
    answers = await client.embed(call.requests, context.caller)

    def encode_reply() -> bytes:
        return dump_json(call.reply(answers, time.monotonic() - context.started_at)).encode()

    return await send_json(request, await run_job(request, call.reply_bytes(answers), encode_reply))
