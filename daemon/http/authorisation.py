"""Which key each route needs, and what is still answered during a drain. A route that is not named needs a key."""

from aiohttp import web
from aiohttp.typedefs import Handler

from treadle.daemon.dialects.kobold.routes import spellings
from treadle.daemon.http.errors import ForbiddenError, UnknownKeyError
from treadle.daemon.http.request_context import CALL, PROBES, route_of
from treadle.daemon.routing.router import UnavailableError
from treadle.daemon.tenants.proxies import forwarding_digest

# KoboldCpp's clients greet a server without their key. `kobold.ROUTES` has each under several spellings.
GREETINGS = ("/api/v1/info/version", "/api/extra/version", "/api/v1/model")
OPEN = (*PROBES, "/", "/console/static/{name}", *(each for path in GREETINGS for each in spellings(path)))
ADMIN = ("/workers", "/slots", "/metrics", "/console/activity", "/console/plan")  # and all that is below them
STEERING = "/workers/"
OF_OTHER_CALLS = ("/api/extra/generate/check", "/api/extra/abort")
_BROWSER_HEADERS = ("Origin", "Sec-Fetch-Site")  # a browser adds one of them to every POST
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP", "Via")


@web.middleware
async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    call, route = request[CALL], route_of(request)
    site = call.site
    # Either header will do, since a proxy may use Authorization for a login of its own.
    given = [key for name in ("Authorization", "X-Api-Key") if (key := _bare(request.headers.get(name, "")))]
    call.tenant = site.keyring.identify(given, call.client)
    if call.tenant.is_address:
        others = [*request.headers.getall("Forwarded", ()), *request.headers.getall("X-Real-IP", ())]
        call.forwarding_digest = forwarding_digest(request.headers.getall("X-Forwarded-For", ()), others)
    if route in OPEN:
        return await handler(request)
    if call.is_stranger:
        raise UnknownKeyError(
            "the API key is not valid" if given else "this server needs an API key, as Authorization: Bearer KEY"
        )
    if route.startswith(ADMIN) and not call.tenant.policy.is_admin:
        _check_local_operator(request, route)
    is_onlooker = route.startswith((*ADMIN, *OF_OTHER_CALLS))
    if site.is_draining and (route.startswith(STEERING) or not is_onlooker):
        raise UnavailableError("the server is shutting down")
    site.open_calls += not is_onlooker
    try:
        return await handler(request)
    finally:
        site.open_calls -= not is_onlooker


def _check_local_operator(request: web.Request, route: str) -> None:
    """The admin routes show every tenant's activity. With no keys at all, they are for this machine's own users."""
    site = request[CALL].site
    if site.keyring.has_keys:
        raise ForbiddenError("this route needs an admin key")
    if not site.is_private or any(name in request.headers for name in _PROXY_HEADERS):
        raise ForbiddenError(
            "this route needs an admin key, unless the server listens on loopback with no proxy: "
            "start it with --admin-key, and with --allow-anonymous if other clients are to need no key"
        )
    if route.startswith(STEERING) and any(name in request.headers for name in _BROWSER_HEADERS):
        raise ForbiddenError("a web page needs an admin key to steer workers: start the server with --admin-key")


def _bare(value: str) -> str:
    scheme, _, rest = value.strip().partition(" ")
    return (rest if scheme.lower() == "bearer" else value).strip()
