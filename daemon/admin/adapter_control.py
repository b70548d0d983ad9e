"""The routes that list, add, replace and remove LoRA adapters, and set their default scales."""

import logging
from functools import partial
from typing import Annotated

import msgspec
from aiohttp import web
from pydantic import Field

from treadle.daemon.adapters.library import RegisteredAdapter
from treadle.daemon.fields.adapter_scales import ScalesById
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.types import Flag
from treadle.daemon.http.body import parse_body, read_body
from treadle.daemon.http.errors import ConflictError, NotFoundError
from treadle.daemon.http.model_choice import model_named
from treadle.daemon.http.request_context import deployment_of, registry_of, run_job
from treadle.daemon.http.routes import Route
from treadle.daemon.registry.registered_model import RegisteredModel
from treadle.daemon.registry.registry import ModelRegistry
from treadle.daemon.settings.flags.adapters import ADAPTER_NAME_RULE, adapter_source, is_adapter_name
from treadle.workers.protocol.adapters import MAX_REGISTERED_ADAPTERS
from treadle.workers.protocol.errors import InputError, ModelError

log = logging.getLogger(__name__)

MAX_PATH_CHARACTERS = 4096
MAX_SCALES_BYTES = 1 << 20


class UnloadFields(RequestFields):
    lora_name: str


class LoadFields(UnloadFields):
    lora_path: Annotated[str, Field(min_length=1, max_length=MAX_PATH_CHARACTERS, pattern=r"^[^\x00-\x1f]*$")]
    load_inplace: Flag = False
    model: str | None = None


class _ScalesFields(RequestFields):
    lora: ScalesById


async def list_adapters(request: web.Request) -> web.StreamResponse:
    """llama-server's list, with each adapter's name too."""
    return web.json_response(list(map(_describe, deployment_of(request).adapters.listed)))


async def set_default_scales(request: web.Request) -> web.StreamResponse:
    raw = await read_body(request)
    scales = await run_job(request, len(raw), partial(_read_scales, raw))
    model = model_named(request, request.query.get("model"))
    await _wait_until_changeable(registry_of(request), model)
    model.version.adapters.set_default_scales(scales)
    log.info("the adapters of %s have new default scales", model.name)
    return web.json_response({"success": True})


async def load_adapter(request: web.Request) -> web.StreamResponse:
    """Add or replace an adapter. Nothing changes until it has been read and checked."""
    registry = registry_of(request)
    fields = await parse_body(request, LoadFields.parse)
    name = fields.lora_name
    if not is_adapter_name(name):
        raise FieldError("lora_name", f"must have {ADAPTER_NAME_RULE}")
    base_name = fields.model or request.query.get("model")
    model = model_named(request, base_name or (owner.name if (owner := _owner_of(name, registry)) else None))
    source = adapter_source(fields.lora_path, name)
    while True:
        await _wait_until_changeable(registry, model)
        version = model.version
        _check_may_add(fields, model, registry)
        try:
            adapter = await model.pack_adapter(source)
        except ModelError as error:
            raise InputError(str(error)) from None
        if model.version is version and model.is_settled:  # Otherwise the model is being replaced.
            break
    _check_may_add(fields, model, registry)
    adapter = version.adapters.put(adapter)
    log.info("the adapter %s of %s is loaded from %s", name, model.name, adapter.path)
    return web.json_response({"success": True, "adapter": _describe(adapter)})


async def unload_adapter(request: web.Request) -> web.StreamResponse:
    """Remove an adapter. The requests that have it keep it."""
    registry = registry_of(request)
    name = (await parse_body(request, UnloadFields.parse)).lora_name
    owner = _owner_of(name, registry)
    if owner is None:
        raise NotFoundError("there is no such adapter: /v1/models lists them")
    model = model_named(request, owner.name)
    await _wait_until_changeable(registry, model)
    model.version.adapters.remove(name)
    log.info("the adapter %s of %s is removed", name, model.name)
    return web.json_response({"success": True})


def _read_scales(raw: bytes) -> dict[int, float]:
    """The body is a bare list, which no other route's is."""
    if len(raw) > MAX_SCALES_BYTES:
        raise InputError(f"the list of scales is larger than {MAX_SCALES_BYTES:,} bytes")
    try:
        listed = msgspec.json.decode(raw, type=list)
    except (ValueError, RecursionError):
        raise InputError("the body must be a JSON list of objects, each with an id and a scale") from None
    return _ScalesFields.parse({"lora": listed}).lora


def _owner_of(name: str, registry: ModelRegistry) -> RegisteredModel | None:
    return next((model for model in registry.models if name in model.version.adapter_names), None)


async def _wait_until_changeable(registry: ModelRegistry, model: RegisteredModel) -> None:
    """Wait out a replacement, since the new version took its adapters from the old one when it was fetched."""
    await registry.wait_until(lambda: model.is_settled)
    if not model.version.is_fetched:
        raise ConflictError(f"the model {model.name} cannot be loaded: /v1/models says why")


def _check_may_add(fields: LoadFields, model: RegisteredModel, registry: ModelRegistry) -> None:
    name, version = fields.lora_name, model.version
    if not (version.settings.adapters.has_names and version.adapters.memory_bytes):
        raise ConflictError(f"{model.name} takes no further adapters: it needs --enable-lora, and must be no encoder")
    if any(name in other.version.names for other in registry.models):
        raise ConflictError(f"a model has the name {name} already")
    owner = _owner_of(name, registry)
    if owner and owner is not model:
        raise ConflictError(f"the model {owner.name} has an adapter named {name} already")
    if owner and not fields.load_inplace:
        raise ConflictError(f"there is an adapter named {name} already: set load_inplace to replace it")
    if not owner and len(version.adapters.by_id) >= MAX_REGISTERED_ADAPTERS:
        raise ConflictError(f"a model may have {MAX_REGISTERED_ADAPTERS:,} adapters")


def _describe(adapter: RegisteredAdapter) -> Json:
    return {
        "id": adapter.id,
        "name": adapter.name or None,
        "path": adapter.label,
        "scale": adapter.default_scale,
        "task_name": "",
        "prompt_prefix": "",
    }


_control = partial(Route, "POST", access="control", model_use="registry")
ROUTES = (
    Route("GET", "/lora-adapters", list_adapters, model_use="description"),
    _control("/lora-adapters", set_default_scales),
    _control("/v1/load_lora_adapter", load_adapter, LoadFields.spellings()),
    _control("/v1/unload_lora_adapter", unload_adapter, UnloadFields.spellings()),
)
