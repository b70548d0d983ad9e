"""The readiness and liveness probes."""

from aiohttp import web

from treadle.daemon.http.request_context import CONTEXT, registry_of
from treadle.daemon.http.routes import Route
from treadle.daemon.routing.router import UnavailableError


async def readiness(request: web.Request) -> web.StreamResponse:
    if request[CONTEXT].server.is_draining:
        raise UnavailableError("the server is shutting down")
    registry = registry_of(request)
    if not registry.has_started:
        raise UnavailableError("the first models are loading")
    if not registry.is_ready:
        raise UnavailableError("no worker is ready")
    return web.json_response({"status": "ok"})


async def liveness(request: web.Request) -> web.StreamResponse:
    """Shows that the event loop turns. A daemon that cannot recover from anything else exits by itself."""
    return web.json_response({"status": "ok"})


ROUTES = (
    Route("GET", "/health", readiness, access="open", logging="probe", model_use="registry"),
    Route("GET", "/v1/health", readiness, access="open", logging="probe", model_use="registry"),
    Route("GET", "/readyz", readiness, access="open", logging="probe", model_use="registry"),
    Route("GET", "/livez", liveness, access="open", logging="probe", model_use="none"),
)
