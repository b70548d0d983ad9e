"""OpenAI's dialect: text completions, chats and the list of models."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from treadle import __version__
from treadle.daemon.api import prompts
from treadle.daemon.api.body import Json
from treadle.daemon.api.costs import timings, usage
from treadle.daemon.api.errors import FieldError
from treadle.daemon.api.fields import REQUIRED, Field, Table, flag, integer, mapping
from treadle.daemon.api.generation import GENERATION_FIELDS, Answer, build_requests, generate
from treadle.daemon.api.logprobs import TokenColumns, token_entries
from treadle.daemon.api.output import dump, dump_flat, sse
from treadle.daemon.api.service import Service
from treadle.workers.protocol import MAX_LOGPROBS, Ending, Event, Request

STREAM_OPTIONS = Table(Field("include_usage", flag, False))


def _include_usage(value: Any) -> bool:
    return bool(STREAM_OPTIONS.parse(mapping(value), "stream_options.")["include_usage"])


def _alternatives(value: Any) -> int | None:
    """Text completions count alternatives, but clients also send a chat's true and false."""
    if isinstance(value, bool):
        return 0 if value else None
    return integer(0, MAX_LOGPROBS)(value)


SHARED_FIELDS = (*GENERATION_FIELDS, Field("stream_options", _include_usage, False))
COMPLETION = Table(
    Field("prompt", prompts.one_prompt, REQUIRED),
    Field("logprobs", _alternatives),
    Field("n_probs", integer(0, MAX_LOGPROBS), 0),
    *SHARED_FIELDS,
)
CHAT = Table(
    Field("messages", prompts.messages, REQUIRED),
    Field("logprobs", flag, False),
    Field("top_logprobs", integer(0, MAX_LOGPROBS), 0),
    Field("n_probs", integer(0, MAX_LOGPROBS), 0),
    *SHARED_FIELDS,
)


@dataclass(frozen=True, slots=True)
class Kind:
    """Where a chat's replies differ from a text completion's."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    whole_text: Callable[[str], Json]
    chunk_text: str  # JSON members, with a place for the text; a template, because every token passes through it
    opening: str | None
    closing: str


TEXT = Kind("cmpl", "text_completion", "text_completion", lambda text: {"text": text}, '"text":%s', None, '"text":""')
MESSAGE = Kind(
    "chatcmpl",
    "chat.completion",
    "chat.completion.chunk",
    lambda text: {"message": {"role": "assistant", "content": text}},
    '"delta":{"content":%s}',
    '"delta":{"role":"assistant","content":""}',
    '"delta":{}',
)


class OpenAiReply:
    def __init__(
        self,
        kind: Kind,
        requests: list[Request],
        model: str,
        logprobs: Callable[[int, Event], Json],
        include_usage: bool,
    ) -> None:
        self.requests = requests
        self._kind = kind
        self._logprobs = logprobs
        self._include_usage = include_usage
        self._head = {
            "id": f"{kind.id_prefix}-{secrets.token_hex(12)}",
            "object": kind.chunk_object,
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": f"treadle-{__version__}",
        }
        self._chunk_start = f'data: {dump_flat(self._head)[:-1]},"choices":[{{"index":'

    def opening(self) -> str:
        opening = self._kind.opening
        return "".join(self._chunk(each.choice, opening) for each in self.requests) if opening else ""

    def piece(self, choice: int, event: Event) -> str:
        if not (event.text or event.logprobs):
            return ""
        logprobs = dump(self._logprobs(choice, event)) if event.logprobs else "null"
        return self._chunk(choice, self._kind.chunk_text % dump_flat(event.text), logprobs)

    def finish(self, answer: Answer) -> str:
        return self._chunk(
            answer.request.choice, self._kind.closing, finish_reason=dump_flat(_finish_reason(answer.ending))
        )

    def closing(self, answers: list[Answer]) -> str:
        return (sse(self._head | {"choices": []} | _costs(answers)) if self._include_usage else "") + "data: [DONE]\n\n"

    def whole(self, answers: list[Answer]) -> Json:
        choices = [
            {
                "index": index,
                **self._kind.whole_text(answer.event.text),
                "logprobs": None if answer.request.logprobs is None else self._logprobs(index, answer.event),
                "finish_reason": _finish_reason(answer.ending),
            }
            for index, answer in enumerate(answers)
        ]
        return self._head | {"object": self._kind.whole_object, "choices": choices} | _costs(answers)

    def _chunk(self, choice: int, members: str, logprobs: str = "null", finish_reason: str = "null") -> str:
        return f'{self._chunk_start}{choice},{members},"logprobs":{logprobs},"finish_reason":{finish_reason}}}]}}\n\n'


def _costs(answers: list[Answer]) -> Json:
    return {"usage": usage(answers), "timings": timings(answers[0])}


def _finish_reason(ending: Ending) -> str:
    return "length" if ending.reason == "length" else "stop"


def _completion_reply(service: Service, values: Json) -> OpenAiReply:
    model = service.model
    logprobs = (values["n_probs"] or None) if values["logprobs"] is None else values["logprobs"]
    requests = build_requests(service, values, prompts.encode_prompt(values["prompt"], model), logprobs)
    columns = [TokenColumns(model.tokenizer.vocabulary) for _ in requests]
    return OpenAiReply(
        TEXT, requests, model.name, lambda choice, event: columns[choice].of(event), values["stream_options"]
    )


def _chat_reply(service: Service, values: Json) -> OpenAiReply:
    model = service.model
    if values["top_logprobs"] and not values["logprobs"]:
        raise FieldError("top_logprobs", "needs logprobs to be true")
    logprobs = values["top_logprobs"] if values["logprobs"] else values["n_probs"] or None
    chat = values["messages"]
    requests = build_requests(service, values, prompts.encode_messages(chat, model), logprobs, chat)

    def entries(choice: int, event: Event) -> Json:
        return {"content": token_entries(event, model.tokenizer.vocabulary)}

    return OpenAiReply(MESSAGE, requests, model.name, entries, values["stream_options"])


async def completions(service: Service, request: web.Request) -> web.StreamResponse:
    return await generate(service, request, COMPLETION, _completion_reply)


async def chat_completions(service: Service, request: web.Request) -> web.StreamResponse:
    return await generate(service, request, CHAT, _chat_reply)


async def models(service: Service, request: web.Request) -> web.StreamResponse:
    model, spec = service.model, service.model.spec
    meta = {
        "n_vocab": spec.vocab_size,
        "n_ctx": model.request_tokens,
        "n_ctx_train": spec.trained_tokens,
        "n_embd": spec.width,
        "n_params": spec.parameters,
        "size": spec.weight_bytes,
    }
    entry = {"id": model.name, "object": "model", "created": model.created, "owned_by": "treadle", "meta": meta}
    return web.json_response({"object": "list", "data": [entry]})


ROUTES = (
    ("POST", "/v1/completions", completions),
    ("POST", "/v1/chat/completions", chat_completions),
    ("GET", "/v1/models", models),
)
