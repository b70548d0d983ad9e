"""A generation's way through the door, the same in every dialect: fields, admission, events, and one ending."""

import secrets
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

from aiohttp import web

from treadle.daemon.deployments.deployment import BULKY_BYTES, Deployment
from treadle.daemon.dialects.peer_fields import REFUSALS
from treadle.daemon.fields.constraints import CONSTRAINT_FIELDS, RETAIN_STATE
from treadle.daemon.fields.model import Field, Table, anything, flag, integer, short_text, strings
from treadle.daemon.fields.sampling import SAMPLING_FIELDS, build_sampling, seeded, without_default_top_k
from treadle.daemon.generation.request_group import Answer as Answer
from treadle.daemon.generation.request_group import RequestGroup
from treadle.daemon.http.body import Json
from treadle.daemon.http.errors import FieldError, error_event, status_of
from treadle.daemon.http.request_context import CALL
from treadle.daemon.http.responses import STREAM_HEADERS, KeepAlive, dump, send_json, write
from treadle.daemon.preprocessing import prompts
from treadle.daemon.preprocessing.token_lists import TOKEN_LIST_FIELDS, allowing_only, known_ids, named_controls
from treadle.kernels.backend import pages_for
from treadle.workers.kv_cache.context_shift import MAX_CONTEXTS, shifts_for
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.text.chat.fitting import ChatInput

MAX_CHOICES = 128
MAX_STOPS = 256
MAX_STOP_CHARACTERS = 1024
MAX_GENKEY_CHARACTERS = 256
MAX_SALT_CHARACTERS = 1024
LOGPROB_BYTES = 80  # about what one takes in JSON

GENKEY = Field("genkey", short_text(MAX_GENKEY_CHARACTERS), "")
CACHE_FIELDS = (Field("cache_prompt", flag, True), Field("cache_salt", short_text(MAX_SALT_CHARACTERS), ""))
GENERATION_FIELDS = (
    Field("model", anything),  # a daemon has one, and clients send any name
    Field("stream", flag, False),
    Field(
        "max_tokens",
        integer(-2, 2**63),
        -1,
        ("max_completion_tokens", "max_tokens", "n_predict", "max_new_tokens", "num_predict", "max_length"),
    ),
    Field("stop", strings(MAX_STOPS, MAX_STOP_CHARACTERS), (), ("stopping_strings", "stop_sequence"), merges=True),
    *CACHE_FIELDS,
    Field("n", integer(1, MAX_CHOICES), 1, ("n_cmpl",)),
    Field("n_keep", integer(-1)),
    Field("n_discard", integer(0), 0),
    Field("post_sampling_probs", flag, False),
    Field("render_special", flag, False),
    Field("skip_special_tokens", flag, True),  # vLLM's word for the opposite
    GENKEY,
    *TOKEN_LIST_FIELDS,
    *SAMPLING_FIELDS,
    *CONSTRAINT_FIELDS,
    RETAIN_STATE,
    *REFUSALS,
)


class Reply(Protocol):
    """An answer in one dialect: either `whole`, or `opening`, each request's `piece`s and `finish`, and `closing`."""

    @property
    def requests(self) -> list[EngineRequest]:
        """Their places here are the indices of pieces and answers, and the order of a list of answers."""

    def opening(self) -> str: ...

    def piece(self, index: int, event: GenerationEvent, /) -> str:
        """For every event, even one without text or tokens, unless it holds nothing but an ending."""

    def finish(self, answer: Answer) -> str: ...

    def closing(self, answers: list[Answer]) -> str: ...

    def whole(self, answers: list[Answer]) -> Json | list[Json]: ...


def build_requests(
    service: Deployment,
    values: Json,
    prompt: tuple[int, ...],
    logprobs: int | None,
    chat: ChatInput | None = None,
    *,
    negative: tuple[int, ...] | None = None,
) -> list[EngineRequest]:
    """A request for each choice. They arrive together, so a worker computes their prompt once.

    `negative` is for a dialect that has its own meaning of `negative_prompt`.
    """
    model = service.model
    sampling = seeded(build_sampling(values, service.sampling, model.tokenizer))
    sampling = without_default_top_k(sampling, values, service.defaults)
    service.whole_rows.check(sampling)
    if values["n"] > (slots := service.fleet.most_slots):
        raise FieldError("n", f"may be at most {slots}, the number of slots")
    grammar = service.constraints.grammar(values)
    if negative is None and sampling.cfg_scale != 1:
        negative = prompts.encode_negative(service.negative_prompt(values), prompt, chat, model)
    vocabulary = model.tokenizer.vocabulary
    allowed = service.phrases.allowed(sampling.banned_strings)
    shows_controls = values["render_special"] or not values["skip_special_tokens"]
    request = EngineRequest(
        id=0,
        prompt=prompt,
        max_tokens=0,
        sampling=sampling,
        stops=values["stop"],
        logprobs=logprobs,
        cache_prompt=values["cache_prompt"],
        cache_salt=values["cache_salt"],
        post_sampling=values["post_sampling_probs"],
        negative_prompt=negative or (),
        grammar=service.grammar if grammar is None else grammar,
        allowed_mask=allowing_only(values["allowed_token_ids"], allowed, vocabulary),
        shown_tokens=tuple(vocabulary.controls) if shows_controls else (),
        stop_tokens=known_ids("stop_token_ids", values["stop_token_ids"], vocabulary),
        named_controls=named_controls(values["stop"], sampling, model.tokenizer),
    )
    pool_tokens = service.fleet.config.pool_tokens
    limits = request.sequence_limits(model.request_tokens, pages_for(pool_tokens))
    if (room := request.max_new_tokens(limits)) < 1:
        raise FieldError(
            "negative_prompt", f"and the prompt leave no room for an answer in a pool of {pool_tokens} tokens"
        )
    asked = service.defaults.get("max_tokens", -1) if values["max_tokens"] == -1 else values["max_tokens"]
    if service.fleet.config.context_shift and not 0 <= asked <= room:
        request, room = _shifting(service, values, request, limits), MAX_CONTEXTS * model.request_tokens
    max_tokens = room if asked < 0 else min(asked, room)
    if values["n"] > 1 and not request.cache_prompt:
        # The choices still share their prompt's pages, under a salt that no other request can know.
        request = replace(request, cache_prompt=True, cache_salt=secrets.token_hex(16))
    return [
        replace(request, id=next(service.request_ids), max_tokens=max_tokens, choice=choice)
        for choice in range(values["n"])
    ]


def _shifting(service: Deployment, values: Json, request: EngineRequest, limits: list[int]) -> EngineRequest:
    keep = service.defaults["n_keep"] if values["n_keep"] is None else values["n_keep"]
    request = replace(request, keep_tokens=keep, discard_tokens=values["n_discard"])
    try:
        shifts_for(request, limits, service.model.tokenizer.vocabulary.bos)
    except ValueError as error:
        raise FieldError("n_keep", str(error)) from None
    return request


async def generate(
    service: Deployment, http: web.Request, table: Table, make_reply: Callable[[Deployment, Json], Reply]
) -> web.StreamResponse:
    """Whatever can be refused is refused before a header is sent."""
    reply, streamed, genkey = await service.prepare(
        http, table, lambda values: (make_reply(service, values), values["stream"], values.get("genkey", ""))
    )
    with (
        service.inbox(http, reply.requests, streamed, service.fleet.total_slots) as inbox,
        service.activity(http).watching(http, genkey, inbox),
    ):
        return await (_stream if streamed else _whole)(service, http, reply, inbox)


async def answer_all(service: Deployment, http: web.Request, requests: list[EngineRequest]) -> list[Answer]:
    """For any number of requests, in their order. They leave a quarter of the slots to others."""
    with service.inbox(http, requests, streamed=False, at_once=max(1, service.fleet.total_slots * 3 // 4)) as inbox:
        return await inbox.all_answers()


async def _whole(service: Deployment, http: web.Request, reply: Reply, inbox: RequestGroup) -> web.StreamResponse:
    answers = await inbox.all_answers()
    events = [answer.event for answer in answers]
    return await send_json(http, await _render(service, events, lambda: dump(reply.whole(answers))))


async def _stream(service: Deployment, http: web.Request, reply: Reply, inbox: RequestGroup) -> web.StreamResponse:
    response = web.StreamResponse(headers=STREAM_HEADERS)
    await response.prepare(http)
    await write(http, response, reply.opening().encode())

    def pieces(news: list[tuple[int, GenerationEvent]]) -> str:
        return "".join(reply.piece(index, each) for index, each in news if each.text or each.tokens or not each.finish)

    with KeepAlive(inbox.wake) as keep_alive:
        while not inbox.is_done:
            data = b""
            try:
                news = await inbox.take()
                data = await _render(service, [each for _, each in news], partial(pieces, news))
                data += "".join(map(reply.finish, inbox.ended(news))).encode()
                if inbox.is_done:
                    data += reply.closing(await inbox.all_answers()).encode()
            except TreadleError as error:
                http[CALL].failure = status_of(error), str(error)
                await write(http, response, data + error_event(error, http.path).encode())
                break
            await write(http, response, keep_alive.or_comment(data))
    return response


async def _render(service: Deployment, events: list[GenerationEvent], render: Callable[[], str]) -> bytes:
    entries = sum(each.logprob_entries + 10 for each in events)  # an answer's wrapping weighs about ten
    if entries * LOGPROB_BYTES > BULKY_BYTES:
        return await service.off_loop(entries * LOGPROB_BYTES, lambda: render().encode())
    return render().encode()
