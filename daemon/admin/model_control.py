"""The routes that load, unload, add, replace and remove models. Each replies when its change is done."""

import logging
from functools import partial

from aiohttp import web

from treadle.daemon.dialects.openai.models import describe_model, usable_models
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import decode_body
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.http.body import parse_body, read_body
from treadle.daemon.http.errors import ConflictError, ForbiddenError
from treadle.daemon.http.model_choice import model_named
from treadle.daemon.http.request_context import CONTEXT, registry_of
from treadle.daemon.http.routes import Route
from treadle.daemon.registry.names import find_by_name
from treadle.daemon.registry.registered_model import RegisteredModel
from treadle.daemon.registry.registry import ModelRegistry, NoRoomError
from treadle.daemon.settings.catalogue import MAX_MODELS, ModelDefinition
from treadle.daemon.settings.errors import SettingError
from treadle.daemon.system.threads import run_in_thread
from treadle.workers.protocol.errors import InputError, TreadleError

log = logging.getLogger(__name__)

_ONE_MODEL = (
    "this daemon was started with one model, which has all the memory and answers to any name: "
    "start it with [models.NAME] tables, --models-dir or --models-preset"
)


class ModelChoiceFields(RequestFields):
    model: str | None = None


async def load_model(request: web.Request) -> web.StreamResponse:
    model = await _chosen_model(request)
    log.info("the model %s is to be loaded", model.name)
    model.load()
    await registry_of(request).wait_until(lambda: model.is_settled)
    if model.failure:
        raise _error_for(model.name, model.failure.error)
    if not model.serving:
        raise ConflictError(f"the model {model.name} was unloaded or removed meanwhile")
    return _done(model)


async def unload_model(request: web.Request) -> web.StreamResponse:
    model = await _chosen_model(request)
    log.info("the model %s is to be unloaded", model.name)
    model.unload()
    await _wait_for_old_instances(registry_of(request), model)
    return _done(model)


async def put_model(request: web.Request) -> web.StreamResponse:
    """Add or replace a model. The body is the JSON form of a [models.NAME] table."""
    registry = registry_of(request)
    name = request.match_info["name"]
    existing = next((model for model in registry.models if name in model.version.names), None)
    if existing is None and not registry.settings.has_catalogue:
        raise ConflictError(_ONE_MODEL)
    if existing is None and len(registry.models) >= MAX_MODELS:
        raise ConflictError(f"a daemon serves at most {MAX_MODELS:,} models")
    table = decode_body(await read_body(request))
    try:
        definition = await run_in_thread("define", partial(registry.catalogue.define, name, table))
    except SettingError as error:
        raise InputError(str(error)) from None
    _check_names(request, definition, existing)

    log.info("the model %s is to be %s", name, "replaced" if existing else "added")
    request[CONTEXT].model_name = name
    model = registry.put(definition, existing)
    version = model.versions.live[-1]
    await registry.wait_until(lambda: version.error or model.is_settled or model.is_removed)
    if version.error:
        model.forget_failed_replacement(version)
        if existing is None and model.versions.live == [version]:
            registry.remove(model)
        raise _error_for(name, version.error)
    if model.is_removed or model.version is not version:
        raise ConflictError(f"another change to the model {name} came first")
    return _done(model)


async def delete_model(request: web.Request) -> web.StreamResponse:
    """Stop serving a model. Its files stay where they are."""
    registry = registry_of(request)
    model = find_by_name(request.match_info["name"], usable_models(request))
    if not registry.settings.has_catalogue:
        raise ConflictError(_ONE_MODEL)
    log.info("the model %s is removed", model.name)
    request[CONTEXT].model_name = model.name
    registry.remove(model)
    await registry.wait_until(lambda: not model.is_removed or model not in registry.models_at_work)
    return web.json_response({"success": True})


async def _chosen_model(request: web.Request) -> RegisteredModel:
    fields = await parse_body(request, ModelChoiceFields.parse, may_be_empty=True)
    name = fields.model or request.query.get("model")
    if not name and not registry_of(request).ignores_names:
        raise FieldError("model", "must be given")
    return model_named(request, name)


def _check_names(request: web.Request, definition: ModelDefinition, existing: RegisteredModel | None) -> None:
    registry = registry_of(request)
    if not request[CONTEXT].caller.tenant.policy.allows_model(
        existing.version.names if existing else [definition.name]
    ):
        raise ForbiddenError("this key is limited to other models")
    if existing and existing.name != definition.name:
        raise ConflictError(f"{definition.name} is an alias of the model {existing.name}: replace it by that name")
    if clash := registry.name_clash(definition, [model for model in registry.models if model is not existing]):
        raise ConflictError(clash)


async def _wait_for_old_instances(registry: ModelRegistry, model: RegisteredModel) -> None:
    leaving = [instance for instance in model.instances if instance.is_retired or instance.is_stopping]
    await registry.wait_until(lambda: all(instance.has_gone for instance in leaving))


def _error_for(name: str, error: Exception) -> TreadleError:
    message = f"the model {name} cannot be loaded: {error}"
    return ConflictError(message) if isinstance(error, NoRoomError) else InputError(message)


def _done(model: RegisteredModel) -> web.Response:
    return web.json_response({"success": True, "model": describe_model(model)})


_control = partial(Route, access="control", model_use="registry")
ROUTES = (
    _control("POST", "/models/load", load_model, ModelChoiceFields.spellings()),
    _control("POST", "/models/unload", unload_model, ModelChoiceFields.spellings()),
    _control("PUT", "/models/{name:.+}", put_model),  # A name may hold slashes.
    _control("DELETE", "/models/{name:.+}", delete_model),
)
