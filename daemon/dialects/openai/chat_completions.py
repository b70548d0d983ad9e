"""OpenAI's chats and list of models, and llama-server's view of a chat's prompt."""

from dataclasses import replace

from aiohttp import web

from treadle.daemon.chat.prompt import CHAT_FIELDS, chat_requests, read_chat, reasoning_format
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.openai.chat_formatter import ChatReply, Reading
from treadle.daemon.dialects.openai.choices import SHARED_FIELDS
from treadle.daemon.dialects.usage import PACE_FIELDS, wants_progress
from treadle.daemon.fields.model import Field, Table, flag, integer
from treadle.daemon.generation.builder import generate
from treadle.daemon.http.body import Json
from treadle.daemon.http.errors import FieldError, error_response
from treadle.daemon.preprocessing import prompts
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.workers.protocol.requests import MAX_LOGPROBS

CHAT = Table(
    *SHARED_FIELDS,
    *CHAT_FIELDS,
    *PACE_FIELDS,
    Field("echo", flag, False),
    Field("logprobs", flag, False),
    Field("top_logprobs", integer(0, MAX_LOGPROBS), 0),
    Field("n_probs", integer(0, MAX_LOGPROBS), 0),
)


def _chat_reply(service: Deployment, values: Json) -> ChatReply:
    if values["top_logprobs"] and not values["logprobs"]:
        raise FieldError("top_logprobs", "needs logprobs to be true")
    logprobs = values["top_logprobs"] or values["n_probs"] or (0 if values["logprobs"] else None)
    if values["echo"] and logprobs is not None:
        raise FieldError("echo", "cannot be used with logprobs in a chat: /v1/completions scores a prompt")
    chat = read_chat(service.defaults, values)
    requests, shape = chat_requests(service, values, chat, logprobs)
    if wants_progress(values):
        requests = [replace(each, reports_progress=True) for each in requests]
    echoed = chat.messages[-1]["content"] if values["echo"] and chat.continues else ""
    reading = Reading(shape, reasoning_format(service, values), echoed, values["include_reasoning"])
    return ChatReply(requests, service.model, service.system_fingerprint, reading, values)


async def chat_completions(service: Deployment, request: web.Request) -> web.StreamResponse:
    return await generate(service, request, CHAT, _chat_reply)


async def apply_template(service: Deployment, request: web.Request) -> web.StreamResponse:
    def prompt(values: Json) -> Json:
        return {"prompt": prompts.render_chat(read_chat(service.defaults, values), service.model)}

    return await service.answer(request, CHAT, prompt)


def _entry(model: ServedModel) -> Json:
    meta = {
        "n_vocab": model.spec.vocab_size,
        "n_ctx": model.request_tokens,
        "n_ctx_train": model.spec.trained_tokens,
        "n_embd": model.spec.hidden_size,
        "n_params": model.spec.parameters,
        "size": model.spec.weight_bytes,
        "ftype": model.spec.quantisation,
    }
    names = {"id": model.name, "aliases": [model.name], "tags": []}
    return names | {"object": "model", "created": model.created, "owned_by": "treadle", "meta": meta}


async def models(service: Deployment, request: web.Request) -> web.StreamResponse:
    return web.json_response({"object": "list", "data": [_entry(service.model)]})


async def one_model(service: Deployment, request: web.Request) -> web.StreamResponse:
    if request.match_info["id"] != service.model.name:
        return error_response(404, f"there is no such model: this server has {service.model.name}", "model")
    return web.json_response(_entry(service.model))


ROUTES = (
    ("POST", "/v1/chat/completions", chat_completions),
    ("POST", "/chat/completions", chat_completions),
    ("POST", "/apply-template", apply_template),
    ("GET", "/v1/models", models),
    ("GET", "/models", models),
    ("GET", "/v1/models/{id:.+}", one_model),  # a name may hold slashes
)
