"""OpenAI's list of models, with llama-server's `meta` and `status`, and the fields that Anthropic's clients read."""

from datetime import UTC, datetime

from aiohttp import web

from treadle.daemon.fields.json_body import Json
from treadle.daemon.http.request_context import CONTEXT, registry_of
from treadle.daemon.http.routes import Route
from treadle.daemon.registry.names import NamedAdapter, find_adapter, find_by_name, usable_adapters, usable_by
from treadle.daemon.registry.registered_model import RegisteredModel
from treadle.daemon.registry.version import ModelSummary


def usable_models(request: web.Request) -> list[RegisteredModel]:
    """The models that the caller's key may use."""
    return usable_by(request[CONTEXT].caller.tenant.policy, registry_of(request).models)


def named_adapters(request: web.Request) -> list[NamedAdapter]:
    """The named adapters that the caller's key may use."""
    return usable_adapters(request[CONTEXT].caller.tenant.policy, registry_of(request).models)


async def list_models(request: web.Request) -> web.StreamResponse:
    entries = [*map(describe_model, usable_models(request)), *map(_describe_adapter, named_adapters(request))]
    return web.json_response({"object": "list", "data": entries, "has_more": False})


async def get_model(request: web.Request) -> web.StreamResponse:
    name = request.match_info["id"]
    if adapter := find_adapter(name, request[CONTEXT].caller.tenant.policy, registry_of(request).models):
        return web.json_response(_describe_adapter(adapter))
    return web.json_response(describe_model(find_by_name(name, usable_models(request))))


def _describe_adapter(adapter: NamedAdapter) -> Json:
    """Its base model's entry, under its own name and with vLLM's `parent`."""
    name = adapter.name
    return describe_model(adapter.model) | {
        "id": name,
        "aliases": [name],
        "display_name": name,
        "parent": adapter.model.name,
    }


def describe_model(model: RegisteredModel) -> Json:
    summary = model.version.summary
    created = summary.created if summary else 0
    return {
        "id": model.name,
        "aliases": model.version.names,
        "tags": [],
        "object": "model",
        "created": created,
        "owned_by": "treadle",
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
        "status": _status(model),
        "architecture": {
            "input_modalities": ["text", "image"] if summary and summary.takes_images else ["text"],
            "output_modalities": ["text"],
        },
        "meta": _meta(summary) if summary else None,
    }


def _status(model: RegisteredModel) -> Json:
    status: Json = {"value": model.status}
    if (progress := model.progress) is not None:
        status["progress"] = round(progress, 3)
    if model.is_being_replaced:
        status["replacing"] = True
    if model.failure:
        status |= {"failed": not model.failure.is_of_replacement, "error": model.failure.cause}
    return status


def _meta(summary: ModelSummary) -> Json:
    return {
        "n_vocab": summary.vocab_size,
        "n_ctx": summary.request_tokens,
        "n_ctx_train": summary.trained_tokens,
        "n_embd": summary.hidden_size,
        "n_params": summary.parameters,
        "size": summary.weight_bytes,
        "ftype": summary.quantisation,
        "task": summary.task,
    }


ROUTES = (
    Route("GET", "/v1/models", list_models, logging="polled", model_use="registry"),
    Route("GET", "/models", list_models, logging="polled", model_use="registry"),
    Route("GET", "/v1/models/{id:.+}", get_model, model_use="registry"),  # A name may hold slashes.
)
