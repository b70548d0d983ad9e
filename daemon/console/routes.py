"""The web console's files, and what its pages ask of the daemon beyond the public routes."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable

from aiohttp import web

from treadle.daemon.console import forms, session
from treadle.daemon.fields.sampling import describe_sampling
from treadle.daemon.http.request_context import deployment_of, registry_of
from treadle.daemon.http.routes import Route
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.system.threads import run_in_thread
from treadle.workers.protocol.sampling_params import DEFAULT_ORDER, SAMPLING_PARAMS
from treadle.workers.sampling.stages import SAMPLERS

CONTENT_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "mjs": "text/javascript",
    "svg": "image/svg+xml",
    "txt": "text/plain",
}
SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = {
    "Content-Security-Policy": SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old modules with new
}


@dataclass(frozen=True, slots=True)
class _StaticFile:
    data: bytes
    content_type: str
    etag: str


@cache
def _static_files() -> dict[str, _StaticFile]:
    """The console's files by name. A name from a request is only ever a key here, and never a path."""
    files = {}
    for name, file in _walk(resources.files("treadle.daemon.console.static")):
        if content_type := CONTENT_TYPES.get(file.name.rpartition(".")[2]):
            data = file.read_bytes()
            files[name] = _StaticFile(data, content_type, hashlib.sha256(data).hexdigest()[:16])
    return files


def _walk(folder: Traversable, prefix: str = "") -> Iterator[tuple[str, Traversable]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _walk(entry, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name, entry


async def static_file(request: web.Request) -> web.StreamResponse:
    is_loaded = _static_files.cache_info().currsize > 0
    files = _static_files() if is_loaded else await run_in_thread("console", _static_files)
    file = files.get(request.match_info.get("name", "index.html"))
    if file is None:
        raise web.HTTPNotFound
    headers = HEADERS | {"ETag": f'"{file.etag}"'}
    if any(etag.value == file.etag for etag in request.if_none_match or ()):
        return web.Response(status=304, headers=headers)
    return web.Response(body=file.data, content_type=file.content_type, charset="utf-8", headers=headers)


async def home_page(request: web.Request) -> web.StreamResponse:
    """The console for a browser. Any other client gets the words by which Ollama's clients know that a server is up."""
    is_browser = "text/html" in request.headers.get("Accept", "")
    response = await static_file(request) if is_browser else web.Response(text="Ollama is running")
    response.headers.add("Vary", "Accept")
    return response


async def about(request: web.Request) -> web.StreamResponse:
    """The model, and the sampling parameters that the chat's settings form shows."""
    deployment = deployment_of(request)
    defaults = describe_sampling(deployment.default_sampling)
    settings = {
        name: {
            "default": defaults[name],
            "help": info.help,
            "low": info.low,
            "high": info.high,
            "whole": type(defaults[name]) is int,
        }
        for name, info in SAMPLING_PARAMS.items()
        if type(defaults[name]) in (int, float) and name != "seed"
    }
    return web.json_response(
        {
            "request_tokens": deployment.model.request_tokens,
            "order": defaults["samplers"],
            "samplers": {name: SAMPLERS[name].label for name in DEFAULT_ORDER},
            "settings": settings,
        }
    )


async def activity(request: web.Request) -> web.StreamResponse:
    """The queue and the slots, which the Live page shows beside /workers."""
    registry = registry_of(request)
    routers = {instance.pool: instance.pool.router for instance in registry.instances if instance.pool}
    waiting_calls = sum(model.waiting_calls for model in registry.models_at_work)
    return web.json_response(
        {
            "queued": waiting_calls + sum(router.queued_requests for router in routers.values()),
            "prompt_tokens": sum(router.prompt_tokens for router in routers.values()),
            "cached_tokens": sum(router.cached_tokens for router in routers.values()),
            "slots": {
                worker.id: list(map(_slot_state, router.slots(worker.id)))
                for pool, router in routers.items()
                for worker in pool.workers
            },
        }
    )


def _slot_state(routed: RoutedRequest | None) -> str:
    if routed is None:
        return "idle"
    return "generating" if routed.tokens else "prompt"


ROUTES = (
    Route("GET", "/", home_page, access="open", model_use="none"),
    Route("GET", "/console/static/{name:.+}", static_file, access="open", logging="polled", model_use="none"),
    Route(
        "POST",
        "/console/session",
        session.session,
        session.SessionForm.spellings(),
        access="open",
        logging="polled",
        model_use="none",
    ),
    Route("GET", "/console/queue", session.queue_place, logging="polled", model_use="none", follows_generation=True),
    Route("GET", "/console/about", about, logging="polled", model_use="description"),
    Route("GET", "/console/activity", activity, access="admin", logging="polled", model_use="registry"),
    Route("POST", "/console/rope", forms.rope, forms.RopeForm.spellings(), logging="polled", model_use="description"),
    Route(
        "POST",
        "/console/plan",
        forms.plan,
        forms.PlanForm.spellings(),
        access="admin",
        logging="polled",
        model_use="description",
    ),
)
