"""The routes by which Ollama's clients find a model, and learn what it can do."""

import math
import time
from typing import Annotated, Any

import numpy as np
from aiohttp import web

from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.ollama.formatter import timestamp
from treadle.daemon.dialects.openai.models import named_adapters, usable_models
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields, spelt
from treadle.daemon.generation.embeddings import serves_embeddings
from treadle.daemon.http.body import answer_from_body, parse_body
from treadle.daemon.http.model_choice import model_or_base_named
from treadle.daemon.http.request_context import registry_of
from treadle.daemon.http.routes import Route
from treadle.daemon.registry.instance import ModelInstance
from treadle.daemon.registry.version import ModelSummary

API_VERSION = "0.14.0"  # of the Ollama whose API this follows. Clients compare it with the least that they need
_CENTURY_SECONDS = 100 * 365 * 24 * 60 * 60
_MAX_LISTED_VALUES = 1024  # A longer array in the metadata, such as the vocabulary, is left out.
_PARAMETERS = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "repeat_last_n")
# Continue sends a suffix only if the template mentions this variable of Ollama's.
_INFILL_COMMENT = "{# This model takes a .Suffix for infill. #}"


class _ShowFields(RequestFields):
    model: Annotated[str | None, spelt("model", "name")] = None
    verbose: Any = None


async def version(request: web.Request) -> web.StreamResponse:
    return web.json_response({"version": API_VERSION})


async def list_models(request: web.Request) -> web.StreamResponse:
    named = [*((model, model.name) for model in usable_models(request)), *named_adapters(request)]
    models = [_listed(name, summary) for model, name in named if (summary := model.version.summary)]
    return web.json_response({"models": models})


async def list_loaded_models(request: web.Request) -> web.StreamResponse:
    return web.json_response({"models": [_loaded(model.serving) for model in usable_models(request) if model.serving]})


async def show_model(request: web.Request) -> web.StreamResponse:
    """Older clients say `name` for `model`."""
    name = await parse_body(request, lambda body: _ShowFields.parse(body).model)
    model = model_or_base_named(request, name)
    deployment = (await registry_of(request).describe(model)).deployment
    summary = model.version.summary
    assert summary
    return await answer_from_body(request, lambda body: _description(deployment, summary))


def _listed(name: str, summary: ModelSummary) -> Json:
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(summary.created),
        "size": summary.weight_bytes,
        "digest": summary.digest,
        "details": _details(summary),
    }


def _loaded(instance: ModelInstance) -> Json:
    summary = instance.version.summary
    assert summary and instance.pool
    idle_seconds = 0.0 if instance.calls else time.monotonic() - instance.last_used_at
    # A century is what Ollama says of a model that is kept for ever.
    expires_at = time.time() + min(instance.idle_seconds - idle_seconds, _CENTURY_SECONDS)
    return _listed(instance.name, summary) | {
        "expires_at": timestamp(expires_at),
        "size_vram": instance.pool.gpu_bytes,
        "context_length": summary.request_tokens,
    }


def _details(summary: ModelSummary) -> Json:
    parameters = summary.parameters
    return {
        "parent_model": "",
        "format": "gguf",
        "family": summary.architecture,
        "families": [summary.architecture],
        "parameter_size": f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.2f}M",
        "quantization_level": summary.quantisation,
    }


def _description(deployment: Deployment, summary: ModelSummary) -> Json:
    model = deployment.model
    template = model.template.source if model.template else ""
    parameters = {"num_ctx": model.request_tokens}
    parameters |= {name: getattr(deployment.default_sampling, name) for name in _PARAMETERS}
    model_info = {key: _plain_value(value) for key, value in model.file.metadata.items() if "chat_template" not in key}
    model_info["general.parameter_count"] = model.spec.parameters
    # Clients size their prompts by this key, so it is what a request gets here.
    model_info[f"{model.spec.architecture}.context_length"] = model.request_tokens
    return {
        "modified_at": timestamp(model.created),
        "details": _details(summary),
        "model_info": model_info,
        "template": template + (_INFILL_COMMENT if deployment.infill_tokens else ""),
        "parameters": "\n".join(f"{name:<30} {value}" for name, value in parameters.items()),
        "capabilities": _capabilities(deployment),
    }


def _capabilities(deployment: Deployment) -> list[str]:
    model = deployment.model
    template = model.template if model.can_generate else None
    capabilities = {
        "completion": model.can_generate,
        "tools": template is not None,  # A template that knows no tools is taught them.
        "vision": model.spec.vision is not None,
        "insert": deployment.infill_tokens is not None,
        "thinking": template is not None and template.reasoning_tags[0] in template.source,
        "embedding": serves_embeddings(deployment),
    }
    return [name for name, is_present in capabilities.items() if is_present]


def _plain_value(value: Any) -> Any:
    """A value of GGUF metadata as JSON can hold it, or None."""
    if isinstance(value, list | np.ndarray):
        return [_plain_value(item) for item in value] if len(value) <= _MAX_LISTED_VALUES else None
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value


ROUTES = (
    Route("GET", "/api/version", version, logging="polled", model_use="none"),
    Route("GET", "/api/tags", list_models, logging="polled", model_use="registry"),
    Route("GET", "/api/ps", list_loaded_models, logging="polled", model_use="registry"),
    Route("POST", "/api/show", show_model, _ShowFields.spellings(), model_use="registry"),
)
