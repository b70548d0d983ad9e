"""KoboldCpp's dialect."""

import time
from collections.abc import Awaitable, Callable

from aiohttp import web

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.kobold.generate import build_request, default, generation_table, kept_stop
from treadle.daemon.dialects.llama.tokenize import CHAT_TO_TOKENIZE
from treadle.daemon.dialects.openai.choices import finish_reason
from treadle.daemon.fields.model import Field, Table, flag, token_ids
from treadle.daemon.generation.builder import GENKEY, generate
from treadle.daemon.generation.request_group import Answer, RequestGroup
from treadle.daemon.http.body import Json
from treadle.daemon.http.request_context import CALL
from treadle.daemon.http.responses import dump, dump_flat, send_json, sse
from treadle.daemon.preprocessing import prompts
from treadle.workers.protocol.events import GenerationEvent

Route = Callable[[Deployment, web.Request], Awaitable[web.StreamResponse]]

# Clients choose what to send by these, so they are the versions whose fields Treadle takes.
API_VERSION = {"result": "1.2.5"}
VERSION = {"result": "KoboldCpp", "version": "1.76"}
ABSENT_FEATURES = ("txt2img", "vision", "transcribe")
STOP_REASONS = {"length": 0, "eos": 1, "stop": 2}

GENERATE, STREAM = generation_table(streamed=False), generation_table(streamed=True)
KEYED = Table(GENKEY)
TOKEN_COUNT = Table(Field("prompt", prompts.parts, ("",)), Field("special", flag, True), CHAT_TO_TOKENIZE)
DETOKENIZE = Table(Field("ids", token_ids, ()))


class KoboldReply:
    def __init__(self, service: Deployment, values: Json) -> None:
        self.requests = [build_request(service, values)]
        self._values = values

    def opening(self) -> str:
        return ""

    def piece(self, index: int, event: GenerationEvent) -> str:
        if not event.text:
            return ""
        return f'event: message\ndata: {{"token":{dump_flat(event.text)},"finish_reason":null}}\n\n'

    def finish(self, answer: Answer) -> str:
        last = {"token": kept_stop(self._values, answer.finish), "finish_reason": finish_reason(answer.finish)}
        return sse(last, "message")

    def closing(self, answers: list[Answer]) -> str:
        return ""

    def whole(self, answers: list[Answer]) -> Json:
        (answer,) = answers
        result = {
            "text": answer.event.text + kept_stop(self._values, answer.finish),
            "finish_reason": finish_reason(answer.finish),
            "prompt_tokens": len(answer.request.prompt),
            "completion_tokens": len(answer.event.tokens),
        }
        return {"results": [result]}


async def whole(service: Deployment, request: web.Request) -> web.StreamResponse:
    return await generate(service, request, GENERATE, KoboldReply)


async def stream(service: Deployment, request: web.Request) -> web.StreamResponse:
    return await generate(service, request, STREAM, KoboldReply)


async def check(service: Deployment, request: web.Request) -> web.StreamResponse:
    inbox = await _keyed(service, request)
    return await send_json(request, dump({"results": [{"text": inbox.text(0) if inbox else ""}]}).encode())


async def abort(service: Deployment, request: web.Request) -> web.StreamResponse:
    if inbox := await _keyed(service, request):
        inbox.stop()
    return web.json_response(dict.fromkeys(("success", "done"), "true" if inbox else "false"))


async def _keyed(service: Deployment, request: web.Request) -> RequestGroup | None:
    genkey = await service.prepare(request, KEYED, lambda values: values["genkey"], may_be_empty=True)
    return service.activity(request).find(request, genkey or request.query.get("genkey", ""))


async def token_count(service: Deployment, request: web.Request) -> web.StreamResponse:
    def answer(values: Json) -> Json:
        ids = prompts.encode_parts("prompt", values["prompt"], service.model, values["special"], parse_special=True)
        return {"value": len(ids), "ids": tuple(ids)}

    return await service.answer(request, TOKEN_COUNT, answer)


async def detokenize(service: Deployment, request: web.Request) -> web.StreamResponse:
    def answer(values: Json) -> Json:
        ids = prompts.encode_parts("ids", values["ids"], service.model, add_special=False, parse_special=False)
        return {"result": service.model.tokenizer.decode(ids), "success": True}

    return await service.answer(request, DETOKENIZE, answer)


async def perf(service: Deployment, request: web.Request) -> web.StreamResponse:
    """Of the asker's tenant. That may be many people, so the seed is withheld."""
    activity, tickets, now = service.activity(request), request[CALL].tenant.requests, time.monotonic()
    last = activity.last
    facts = {
        "last_process": last.prompt_ms_per_token,
        "last_eval": last.generation_ms_per_token,
        "last_token_count": last.generated_tokens,
        "last_seed": -1,
        "total_gens": activity.answers,
        "stop_reason": STOP_REASONS.get(last.reason, -1),
        "queue": sum(each.lease is None for each in tickets),
        "idle": int(not tickets),
        "uptime": now - service.started,
        "idletime": 0.0 if tickets else now - activity.last_active,
    }
    return web.json_response(facts)


async def model(service: Deployment, request: web.Request) -> web.StreamResponse:
    return web.json_response({"result": "protected-model" if request[CALL].is_stranger else service.model.name})


async def version(service: Deployment, request: web.Request) -> web.StreamResponse:
    protected = not request[CALL].site.keyring.admits_anonymous
    return web.json_response(VERSION | {"protected": protected} | dict.fromkeys(ABSENT_FEATURES, False))


def _telling(facts: Callable[[Deployment], Json]) -> Route:
    async def route(service: Deployment, request: web.Request) -> web.StreamResponse:
        return web.json_response(facts(service))

    return route


def spellings(path: str) -> list[str]:
    return [each + slash for each in dict.fromkeys((path, path.replace("/v1/", "/latest/"))) for slash in ("", "/")]


_context = _telling(lambda service: {"value": service.model.request_tokens})

PLAIN_ROUTES: tuple[tuple[str, str, Route], ...] = (
    ("POST", "/api/v1/generate", whole),
    ("POST", "/api/extra/generate/stream", stream),
    ("GET", "/api/extra/generate/check", check),
    ("POST", "/api/extra/generate/check", check),
    ("POST", "/api/extra/abort", abort),
    ("POST", "/api/extra/tokencount", token_count),
    ("POST", "/api/extra/tokenize", token_count),
    ("POST", "/api/extra/detokenize", detokenize),
    ("GET", "/api/v1/model", model),
    ("GET", "/api/v1/info/version", _telling(lambda _: API_VERSION)),
    ("GET", "/api/extra/version", version),
    ("GET", "/api/v1/config/max_length", _telling(lambda service: {"value": default(service, "max_tokens")})),
    ("GET", "/api/v1/config/max_context_length", _context),
    ("GET", "/api/extra/true_max_context_length", _context),
    ("GET", "/api/v1/config/soft_prompt", _telling(lambda _: {"value": ""})),
    ("GET", "/api/v1/config/soft_prompts_list", _telling(lambda _: {"values": []})),
    ("GET", "/api/extra/perf", perf),
)
ROUTES = tuple((method, each, route) for method, path, route in PLAIN_ROUTES for each in spellings(path))
