"""llama-server's own dialect."""

from collections.abc import Callable
from typing import Any

from aiohttp import web

from treadle import __version__
from treadle.daemon.api import prompts
from treadle.daemon.api.body import Json
from treadle.daemon.api.costs import timings
from treadle.daemon.api.fields import REQUIRED, BadValueError, Field, Table, flag, integer
from treadle.daemon.api.generation import GENERATION_FIELDS, Answer, build_requests, generate
from treadle.daemon.api.logprobs import token_entries
from treadle.daemon.api.output import dump, dump_flat, send_json, sse
from treadle.daemon.api.sampling import describe_sampling
from treadle.daemon.api.service import Service
from treadle.daemon.router import Ticket, UnavailableError
from treadle.daemon.served import ServedModel
from treadle.kernels.backend import pages_for
from treadle.workers.model.rope import RopeSettings
from treadle.workers.protocol import MAX_LOGPROBS, Event, Request
from treadle.workers.text.vocabulary import Vocabulary

STOP_TYPES = {"eos": "eos", "stop": "word", "length": "limit"}


def _token_ids(value: Any) -> list[int]:
    if not isinstance(value, list) or not all(type(each) is int for each in value):
        raise BadValueError("must be a list of token ids")
    return value


COMPLETION = Table(
    Field("prompt", prompts.one_prompt, REQUIRED),
    Field("n_probs", integer(0, MAX_LOGPROBS), 0),
    Field("return_tokens", flag, False),
    *GENERATION_FIELDS,
)
TOKENIZE = Table(
    Field("content", prompts.parts, ()),
    Field("add_special", flag, False),
    Field("parse_special", flag, True),
    Field("with_pieces", flag, False),
)
DETOKENIZE = Table(Field("tokens", _token_ids, ()))


class LlamaReply:
    def __init__(self, service: Service, values: Json) -> None:
        self._model = model = service.model
        prompt = prompts.encode_prompt(values["prompt"], model)
        self.requests = build_requests(service, values, prompt, values["n_probs"] or None)
        first = self.requests[0]
        self._room = first.room(first.limits(model.request_tokens, pages_for(service.fleet.config.pool_tokens)))
        self._prompt_text = model.tokenizer.decode(prompt)
        self._return_tokens = values["return_tokens"]
        self._sent_tokens = [0] * len(self.requests)

    def opening(self) -> str:
        return ""

    def piece(self, choice: int, event: Event) -> str:
        self._sent_tokens[choice] += len(event.tokens)
        piece = {
            "index": choice,
            "content": event.text,
            "tokens": event.tokens,
            "stop": False,
            "id_slot": -1,
            "tokens_predicted": self._sent_tokens[choice],
            "tokens_evaluated": len(self.requests[0].prompt),
        }
        return sse(piece | self._probabilities(event)) if event.logprobs else f"data: {dump_flat(piece)}\n\n"

    def finish(self, answer: Answer) -> str:
        return sse(self._final(answer))

    def closing(self, answers: list[Answer]) -> str:
        return ""

    def whole(self, answers: list[Answer]) -> Json | list[Json]:
        replies = [
            self._final(each)
            | {"content": each.event.text, "tokens": each.event.tokens if self._return_tokens else ()}
            | self._probabilities(each.event)
            for each in answers
        ]
        return replies if len(replies) > 1 else replies[0]

    def _final(self, ended: Answer) -> Json:
        request, answer, ending = ended.request, ended.event, ended.ending
        return {
            "index": request.choice,
            "content": "",
            "tokens": (),
            "id_slot": ended.slot,
            "stop": True,
            "model": self._model.name,
            "tokens_predicted": len(answer.tokens),
            "tokens_evaluated": len(request.prompt),
            "generation_settings": _settings(request),
            "prompt": self._prompt_text,
            "has_new_line": "\n" in answer.text,
            "truncated": ending.shifted or (ending.reason == "length" and len(answer.tokens) >= self._room),
            "stop_type": STOP_TYPES[ending.reason],
            "stopping_word": ending.detail if ending.reason == "stop" else "",
            "tokens_cached": len(request.prompt) + max(0, len(answer.tokens) - 1),  # the last is never computed
            "timings": timings(ended),
        }

    def _probabilities(self, event: Event) -> Json:
        if self.requests[0].logprobs is None:
            return {}
        entries = token_entries(event, self._model.tokenizer.vocabulary, as_chances=self.requests[0].post_sampling)
        return {"completion_probabilities": entries}


def _settings(request: Request) -> Json:
    return describe_sampling(request.sampling) | {
        "n_predict": request.max_tokens,
        "max_tokens": request.max_tokens,
        "n_probs": request.logprobs or 0,
        "stop": request.stops,
    }


async def completion(service: Service, request: web.Request) -> web.StreamResponse:
    return await generate(service, request, COMPLETION, LlamaReply)


async def tokenize(service: Service, request: web.Request) -> web.StreamResponse:
    return await _answer(service, request, TOKENIZE, _tokens)


async def detokenize(service: Service, request: web.Request) -> web.StreamResponse:
    return await _answer(service, request, DETOKENIZE, _content)


async def _answer(
    service: Service, request: web.Request, table: Table, answer: Callable[[Json, ServedModel], Json]
) -> web.StreamResponse:
    data = await service.prepare(request, table, lambda values: dump(answer(values, service.model)).encode())
    return await send_json(request, data)


def _tokens(values: Json, model: ServedModel) -> Json:
    ids = prompts.encode_parts("content", values["content"], model, values["add_special"], values["parse_special"])
    vocabulary = model.tokenizer.vocabulary
    return {"tokens": (_with_piece(id, vocabulary) for id in ids) if values["with_pieces"] else tuple(ids)}


def _with_piece(id: int, vocabulary: Vocabulary) -> Json:
    piece = vocabulary.piece(id, True)
    try:
        return {"id": id, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": id, "piece": list(piece)}


def _content(values: Json, model: ServedModel) -> Json:
    ids = prompts.encode_parts("tokens", values["tokens"], model, add_special=False, parse_special=False)
    return {"content": model.tokenizer.decode(ids)}


async def props(service: Service, request: web.Request) -> web.StreamResponse:
    model, fleet = service.model, service.fleet
    vocabulary = model.tokenizer.vocabulary
    defaults = _settings(Request(0, (), -1, service.sampling))
    return web.json_response(
        {
            "default_generation_settings": {"n_ctx": model.request_tokens, "params": defaults},
            "total_slots": len(fleet.seats) * fleet.config.slots,
            "model_alias": model.name,
            "model_path": str(model.path),
            "chat_template": model.template.source if model.template else "",
            "bos_token": "" if vocabulary.bos is None else model.tokenizer.decode([vocabulary.bos]),
            "eos_token": "" if vocabulary.eos is None else model.tokenizer.decode([vocabulary.eos]),
            "modalities": {"vision": False, "audio": False},
            "build_info": f"treadle-{__version__}",
            "is_sleeping": False,
            "rope": _rope(model.spec.rope),
            "context_shift": fleet.config.context_shift,
        }
    )


def _rope(rope: RopeSettings) -> Json:
    return {name: getattr(rope, name) for name in rope.sources} | {"sources": rope.sources, "note": rope.note}


async def slots(service: Service, request: web.Request) -> web.StreamResponse:
    fleet = service.fleet
    found = [
        {"id": seat.id * fleet.config.slots + index, "n_ctx": service.model.request_tokens} | _slot(ticket)
        for seat in fleet.seats
        for index, ticket in enumerate(fleet.router.slots(seat.id))
    ]
    if request.query.get("fail_on_no_slot", "0") not in ("0", "false", "") and all(
        slot["is_processing"] for slot in found
    ):
        raise UnavailableError("every slot is busy")
    return web.json_response(found)


def _slot(ticket: Ticket | None) -> Json:
    """Anyone may ask, so it shows nothing that a user wrote: no prompt, stop string, bias or seed."""
    if ticket is None:
        return {"speculative": False, "is_processing": False}
    request, done = ticket.request, len(ticket.tokens)
    params = {name: value for name, value in _settings(request).items() if not isinstance(value, tuple)}
    del params["seed"]
    return {
        "speculative": False,
        "is_processing": True,
        "id_task": request.id,
        "params": params,
        "next_token": [{"has_next_token": True, "n_remain": request.max_tokens - done, "n_decoded": done}],
    }


ROUTES = (
    ("POST", "/completion", completion),
    ("POST", "/completions", completion),
    ("POST", "/tokenize", tokenize),
    ("POST", "/detokenize", detokenize),
    ("GET", "/props", props),
    ("GET", "/slots", slots),
)
