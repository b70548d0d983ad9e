"""OpenAI's list of models, with llama-server's `meta`."""

from aiohttp import web

from treadle.daemon.fields.json_body import Json
from treadle.daemon.http.errors import error_response
from treadle.daemon.http.request_context import deployment_of
from treadle.daemon.http.routes import Route
from treadle.daemon.preprocessing.served_model import ServedModel


async def list_models(request: web.Request) -> web.StreamResponse:
    return web.json_response({"object": "list", "data": [_describe(deployment_of(request).model)]})


async def get_model(request: web.Request) -> web.StreamResponse:
    model = deployment_of(request).model
    if request.match_info["id"] not in model.names:
        return error_response(404, f"there is no such model: this server has {model.name}", "model")
    return web.json_response(_describe(model))


def _describe(model: ServedModel) -> Json:
    return {
        "id": model.name,
        "aliases": model.names,
        "tags": [],
        "object": "model",
        "created": model.created,
        "owned_by": "treadle",
        "meta": {
            "n_vocab": model.spec.vocab_size,
            "n_ctx": model.request_tokens,
            "n_ctx_train": model.spec.trained_tokens,
            "n_embd": model.spec.hidden_size,
            "n_params": model.spec.parameters,
            "size": model.spec.weight_bytes,
            "ftype": model.spec.quantisation,
        },
    }


ROUTES = (
    Route("GET", "/v1/models", list_models),
    Route("GET", "/models", list_models),
    Route("GET", "/v1/models/{id:.+}", get_model),  # A name may hold slashes.
)
