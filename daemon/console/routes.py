"""The web console's files, and what its pages ask of the daemon beyond the public routes."""

import hashlib
from functools import cache
from importlib import resources

from aiohttp import web

from treadle.daemon.console import forms as console_forms
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.fields.sampling import describe_sampling
from treadle.daemon.routing.routed_request import RoutedRequest
from treadle.daemon.system.threads import in_thread
from treadle.workers.protocol.sampling_params import SAMPLING_PARAMS
from treadle.workers.sampling.order import SAMPLERS

TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old modules with new
}


@cache
def _files() -> dict[str, tuple[bytes, str, str]]:
    """Each one's bytes, type and tag. A name from a request is only ever a key here, and never a path."""
    found = {}
    for file in resources.files("treadle.daemon.console.static").iterdir():
        if kind := TYPES.get(file.name.rpartition(".")[2]):
            data = file.read_bytes()
            found[file.name] = data, kind, hashlib.sha256(data).hexdigest()[:16]
    return found


async def static(service: Deployment | None, request: web.Request) -> web.StreamResponse:
    files = _files() if _files.cache_info().currsize else await in_thread("console", _files)
    if (found := files.get(request.match_info.get("name", "index.html"))) is None:
        raise web.HTTPNotFound
    data, kind, tag = found
    headers = HEADERS | {"ETag": f'"{tag}"'}
    if any(each.value == tag for each in request.if_none_match or ()):
        return web.Response(status=304, headers=headers)
    return web.Response(body=data, content_type=kind, charset="utf-8", headers=headers)


static.needs_model = False  # type: ignore[attr-defined]


async def about(service: Deployment, request: web.Request) -> web.StreamResponse:
    model, defaults = service.model, describe_sampling(service.sampling)
    return web.json_response(
        {
            "model": model.name,
            "request_tokens": model.request_tokens,
            "trained_tokens": model.spec.trained_tokens,
            "order": defaults["samplers"],
            "samplers": {name: sampler.label for name, sampler in SAMPLERS.items()},
            "settings": {
                name: {"default": defaults[name], "help": setting.help, "low": setting.low, "high": setting.high}
                | {"whole": type(defaults[name]) is int}
                for name, setting in SAMPLING_PARAMS.items()
                if type(defaults[name]) in (int, float) and name != "seed"
            },
        }
    )


async def activity(service: Deployment, request: web.Request) -> web.StreamResponse:
    """What /workers lacks."""
    fleet = service.fleet
    return web.json_response(
        {
            "queued": fleet.router.queued,
            "prompt_tokens": fleet.router.prompt_tokens,
            "cached_tokens": fleet.router.cached_tokens,
            "slots": {seat.id: list(map(_slot, fleet.router.slots(seat.id))) for seat in fleet.workers},
        }
    )


def _slot(ticket: RoutedRequest | None) -> str:
    return "idle" if ticket is None else "generating" if ticket.tokens else "prompt"


ROUTES = (
    ("GET", "/", static),
    ("GET", "/console/static/{name}", static),
    ("GET", "/console/about", about),
    ("GET", "/console/activity", activity),
    ("POST", "/console/rope", console_forms.rope),
    ("POST", "/console/plan", console_forms.plan),
)
