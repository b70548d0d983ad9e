"""Gives a request the model that it names, in its body's `model` or its query's, before its handler runs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from treadle.daemon.adapters.library import AdapterChoice
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import decode_body
from treadle.daemon.generation.engine_client import EngineClient
from treadle.daemon.http.body import read_body
from treadle.daemon.http.errors import NotFoundError
from treadle.daemon.http.request_context import CONTEXT, registry_of, run_job
from treadle.daemon.http.routes import ModelUse
from treadle.daemon.registry.instance import ModelInstance
from treadle.daemon.registry.names import find_adapter, find_only_adapter, may_use_adapter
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
        await describing(request, await requested_model(request))
        return await handler(request)

    async def with_workers(request: web.Request) -> web.StreamResponse:
        async with using(request, await requested_model(request)):
            return await handler(request)

    return {"none": handler, "registry": with_registry, "description": with_description, "workers": with_workers}[use]


async def requested_model(request: web.Request) -> RegisteredModel:
    """The model that the request names, or the base model of the adapter that it names."""
    name = None if registry_of(request).ignores_names else await _requested_name(request)
    return model_or_base_named(request, name)


def model_or_base_named(request: web.Request, name: str | None) -> RegisteredModel:
    """`model_named`, where the name may be an adapter's. The request's client will then apply that adapter."""
    context = request[CONTEXT]
    policy, models = context.caller.tenant.policy, registry_of(request).models
    adapter = find_adapter(name, policy, models) if name else find_only_adapter(policy, models)
    if adapter is None:
        return model_named(request, name)
    context.adapter_name = adapter.name
    context.model_name = adapter.model.name
    return adapter.model


def model_named(request: web.Request, name: str | None) -> RegisteredModel:
    """The model by this name, if the caller's key may use it. The log's line for the request names it."""
    context = request[CONTEXT]
    model = registry_of(request).find(name, context.caller.tenant.policy)
    context.model_name = model.name
    return model


def models_in_query(request: web.Request) -> list[RegisteredModel]:
    """The model that the query's `model` names, or else every model that has or takes calls."""
    name = request.query.get("model")
    return [model_named(request, name)] if name else registry_of(request).models_at_work


async def describing(request: web.Request, model: RegisteredModel) -> None:
    """Give the request a client that can tokenise for the model and tell of it. The model is not loaded."""
    _give_client(request, await registry_of(request).describe(model))


@asynccontextmanager
async def using(request: web.Request, model: RegisteredModel) -> AsyncIterator[ModelInstance]:
    """Wait until the model is loaded, and keep it so for the block. The wait counts against the key's limits."""
    context = request[CONTEXT]
    if registry_of(request).awaits_admin(model):
        raise FieldError("model", "is not loaded, and --no-models-autoload leaves that to an admin: see /models/load")
    context.server.usage.check_quota(context.caller.tenant)
    with context.server.model_calls.tracking(context.caller, model) as call:
        with context.account.preparing_call():
            instance = call.instance = await model.acquire()
        try:
            assert instance.client
            _give_client(request, instance.client)
            yield instance
        finally:
            model.release(instance)


def _give_client(request: web.Request, client: EngineClient) -> None:
    """Give the request a model's client, with only those adapters that its key may use."""
    context = request[CONTEXT]
    library = client.deployment.adapters.library
    named = library.by_name.get(context.adapter_name)
    if context.adapter_name and named is None:
        raise NotFoundError("the adapter was removed while its model was loading")
    if library.memory_bytes:
        may_use = partial(may_use_adapter, context.caller.tenant.policy, client.deployment.model.names)
        client = client.with_adapters(AdapterChoice(library, may_use, named))
    context.client = client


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
