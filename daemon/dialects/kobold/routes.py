"""KoboldCpp's routes: the table of them all, and those that do not generate."""

import time
from dataclasses import replace
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import Field

from treadle.daemon.dialects.endpoint import generation_route
from treadle.daemon.dialects.kobold.generate import KoboldGeneration, KoboldStream, default_max_tokens
from treadle.daemon.dialects.peer_fields import CHAT_TO_TOKENIZE
from treadle.daemon.dialects.shared_fields import Genkey
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.prompts import OnePrompt
from treadle.daemon.fields.types import Flag, TokenIds
from treadle.daemon.generation.request_group import RequestGroup
from treadle.daemon.http.body import answer_from_body, parse_body
from treadle.daemon.http.model_choice import requested_model
from treadle.daemon.http.request_context import CONTEXT, deployment_of, registry_of, takes_images
from treadle.daemon.http.responses import dump_json, send_json
from treadle.daemon.http.routes import Route, RouteLogging
from treadle.daemon.preprocessing.prompts import decode_tokens, encode_parts

# Clients choose what to send by these, so they are the versions whose fields Treadle takes.
API_VERSION = "1.2.5"
KOBOLDCPP_VERSION = "1.76"
ABSENT_FEATURES = ("txt2img", "transcribe")
STOP_REASONS = {"length": 0, "eos": 1, "stop": 2}  # for each finish reason


class GenkeyFields(RequestFields):
    genkey: Genkey = ""


class TokenCountFields(RequestFields):
    unsupported = (CHAT_TO_TOKENIZE,)

    prompt: OnePrompt = Field(default=[""])
    special: Flag = True


class TokenIdFields(RequestFields):
    ids: TokenIds = ()


async def check_generation(request: web.Request) -> web.StreamResponse:
    """The text so far of the caller's generation with this genkey."""
    group = await _find_generation(request)
    text = group.text_so_far(0) if group else ""
    return await send_json(request, dump_json({"results": [{"text": text}]}).encode())


async def abort_generation(request: web.Request) -> web.StreamResponse:
    group = await _find_generation(request)
    if group:
        group.stop()
    outcome = "true" if group else "false"  # KoboldCpp sends strings here, not booleans.
    return web.json_response({"success": outcome, "done": outcome})


async def _find_generation(request: web.Request) -> RequestGroup | None:
    fields = await parse_body(request, GenkeyFields.parse, may_be_empty=True)
    caller = request[CONTEXT].caller
    activity = registry_of(request).clients.activity_of(caller.tenant)
    return activity.find(caller, fields.genkey or request.query.get("genkey", ""))


async def count_tokens(request: web.Request) -> web.StreamResponse:
    model = deployment_of(request).model

    def answer(body: Json) -> Json:
        fields = TokenCountFields.parse(body)
        tokens = encode_parts("prompt", fields.prompt, model, add_special=fields.special)
        return {"value": len(tokens), "ids": tuple(tokens)}

    return await answer_from_body(request, answer)


async def detokenize(request: web.Request) -> web.StreamResponse:
    model = deployment_of(request).model

    def answer(body: Json) -> Json:
        return {"result": decode_tokens("ids", TokenIdFields.parse(body).ids, model), "success": True}

    return await answer_from_body(request, answer)


async def performance(request: web.Request) -> web.StreamResponse:
    """The figures of the caller's tenant. That may be many people, so the seed is withheld."""
    clients = registry_of(request).clients
    tenant = request[CONTEXT].caller.tenant
    activity = clients.activity_of(tenant)
    last = activity.last_answer
    now = time.monotonic()
    return web.json_response(
        {
            "last_process": last.prompt_ms_per_token,
            "last_eval": last.generation_ms_per_token,
            "last_token_count": last.generated_tokens,
            "last_seed": -1,
            "total_gens": activity.answer_count,
            "stop_reason": STOP_REASONS.get(last.finish_reason, -1),
            "queue": tenant.account.queued_requests,
            "idle": 0 if tenant.account.requests else 1,
            "uptime": now - clients.started_at,
            "idletime": 0.0 if tenant.account.requests else now - activity.last_active_at,
        }
    )


async def model_name(request: web.Request) -> web.StreamResponse:
    name = (await requested_model(request)).name if request[CONTEXT].is_authenticated else "protected-model"
    return web.json_response({"result": name})


async def version(request: web.Request) -> web.StreamResponse:
    is_protected = not request[CONTEXT].server.keyring.admits_anonymous
    identity = {"result": "KoboldCpp", "version": KOBOLDCPP_VERSION, "protected": is_protected}
    return web.json_response(identity | dict.fromkeys(ABSENT_FEATURES, False) | {"vision": takes_images(request)})


async def max_length(request: web.Request) -> web.StreamResponse:
    return web.json_response({"value": default_max_tokens(deployment_of(request))})


async def max_context_length(request: web.Request) -> web.StreamResponse:
    return web.json_response({"value": deployment_of(request).model.request_tokens})


def _constant(reply: Json) -> Handler:
    async def handler(request: web.Request) -> web.StreamResponse:
        return web.json_response(reply)

    return handler


def _path_spellings(path: str) -> list[str]:
    """KoboldCpp takes /api/latest/ for /api/v1/."""
    return list(dict.fromkeys((path, path.replace("/v1/", "/latest/"))))


def _genkey_route(method: str, path: str, handler: Handler, is_polled: bool) -> Route:
    logging: RouteLogging = "polled" if is_polled else "always"
    return Route(
        method, path, handler, GenkeyFields.spellings(), logging=logging, model_use="registry", follows_generation=True
    )


_about_model = partial(Route, model_use="description")
_about_server = partial(Route, model_use="registry")
_ROUTES = (
    generation_route("/api/v1/generate", KoboldGeneration),
    generation_route("/api/extra/generate/stream", KoboldStream),
    _genkey_route("GET", "/api/extra/generate/check", check_generation, is_polled=True),
    _genkey_route("POST", "/api/extra/generate/check", check_generation, is_polled=True),
    _genkey_route("POST", "/api/extra/abort", abort_generation, is_polled=False),
    _about_model("POST", "/api/extra/tokencount", count_tokens, TokenCountFields.spellings()),
    _about_model("POST", "/api/extra/tokenize", count_tokens, TokenCountFields.spellings()),
    _about_model("POST", "/api/extra/detokenize", detokenize, TokenIdFields.spellings()),
    # KoboldCpp's clients call these three without their key, to learn what the server is.
    _about_server("GET", "/api/v1/model", model_name, access="open"),
    _about_server("GET", "/api/v1/info/version", _constant({"result": API_VERSION}), access="open"),
    _about_server("GET", "/api/extra/version", version, access="open"),
    _about_model("GET", "/api/v1/config/max_length", max_length),
    _about_model("GET", "/api/v1/config/max_context_length", max_context_length),
    _about_model("GET", "/api/extra/true_max_context_length", max_context_length),
    _about_server("GET", "/api/v1/config/soft_prompt", _constant({"value": ""})),
    _about_server("GET", "/api/v1/config/soft_prompts_list", _constant({"values": []})),
    _about_server("GET", "/api/extra/perf", performance, logging="polled"),
)
ROUTES = tuple(replace(route, path=path) for route in _ROUTES for path in _path_spellings(route.path))
