"""Gives a request the model that it names, in its body's `model` or its query's, before its handler runs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import decode_body
from treadle.daemon.http.body import read_body
from treadle.daemon.http.request_context import CONTEXT, registry_of, run_job
from treadle.daemon.http.routes import ModelUse
from treadle.daemon.registry.instance import ModelInstance
from treadle.daemon.registry.registered_model import RegisteredModel
from treadle.daemon.system.thread_pools import LARGE_JOB_BYTES


class _NamesModel(msgspec.Struct):
    """A body, of which all other fields are skipped. That costs far less than decoding them."""

    model: Any = None


def with_model(handler: Handler, use: ModelUse) -> Handler:
    """The handler, run with as much of a model as its route needs."""

    async def with_registry(request: web.Request) -> web.StreamResponse:
        registry_of(request)
        return await handler(request)

    async def with_description(request: web.Request) -> web.StreamResponse:
        request[CONTEXT].client = await registry_of(request).describe(await requested_model(request))
        return await handler(request)

    async def with_workers(request: web.Request) -> web.StreamResponse:
        async with using(request, await requested_model(request)):
            return await handler(request)

    return {"none": handler, "registry": with_registry, "description": with_description, "workers": with_workers}[use]


async def requested_model(request: web.Request) -> RegisteredModel:
    """The model that the request names."""
    name = None if registry_of(request).ignores_names else await _requested_name(request)
    return model_named(request, name)


def model_named(request: web.Request, name: str | None) -> RegisteredModel:
    """The model by this name, if the caller's key may use it. The log's line for the request names it."""
    context = request[CONTEXT]
    model = registry_of(request).find(name, context.caller.tenant.policy)
    context.model_name = model.name
    return model


@asynccontextmanager
async def using(request: web.Request, model: RegisteredModel) -> AsyncIterator[ModelInstance]:
    """Wait until the model is loaded, and keep it so for the block. The wait counts against the key's limits."""
    context = request[CONTEXT]
    if not registry_of(request).settings.loads_on_demand and model.status in ("unloaded", "downloading"):
        raise FieldError("model", "is not loaded, and --no-models-autoload leaves that to an admin: see /models/load")
    with context.account.preparing_call():
        instance = await model.acquire()
    try:
        context.client = instance.client
        yield instance
    finally:
        model.release(instance)


async def _requested_name(request: web.Request) -> str | None:
    name = None
    if request.method == "POST":
        with request[CONTEXT].account.preparing_call():
            raw = await read_body(request)
        is_large = len(raw) > LARGE_JOB_BYTES
        name = await run_job(request, len(raw), lambda: _name_in(raw)) if is_large else _name_in(raw)
    return name or request.query.get("model")


def _name_in(raw: bytes) -> str | None:
    try:
        name = msgspec.json.decode(raw, type=_NamesModel).model if raw else None
    except (ValueError, RecursionError):  # `decode_body` takes more, such as half a surrogate pair, and names a fault.
        name = decode_body(raw).get("model")
    if name is not None and not isinstance(name, str):
        raise FieldError("model", "must be a string")
    return name
