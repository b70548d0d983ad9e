"""The middleware that finds a request's tenant, checks that it may call the route, and refuses new work in a drain."""

from aiohttp import web
from aiohttp.typedefs import Handler

from treadle.daemon.http.errors import ForbiddenError, UnknownKeyError
from treadle.daemon.http.request_context import CONTEXT
from treadle.daemon.routing.router import UnavailableError
from treadle.daemon.tenants.proxies import forwarding_digest

# Either header may hold the key, since a proxy may use Authorization for a login of its own.
_KEY_HEADERS = ("Authorization", "X-Api-Key")
_BROWSER_HEADERS = ("Origin", "Sec-Fetch-Site")  # A browser adds one of them to every POST.
_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP", "Via")


@web.middleware
async def authorise(request: web.Request, handler: Handler) -> web.StreamResponse:
    with request[CONTEXT].held:
        return await _handle_if_allowed(request, handler)


async def _handle_if_allowed(request: web.Request, handler: Handler) -> web.StreamResponse:
    context = request[CONTEXT]
    keys = _given_keys(request)
    _identify(request, keys)
    access = context.route.access if context.route else "key"
    if access == "open":
        return await handler(request)
    if not context.is_authenticated:
        if name := max(map(context.server.keyring.expired_name, keys), default=""):
            raise UnknownKeyError(f"the API key of {name} has expired")
        raise UnknownKeyError(
            "the API key is not valid" if keys else "this server needs an API key, as Authorization: Bearer KEY"
        )
    if access in ("admin", "control") and (refusal := _admin_refusal(request, changes_server=access == "control")):
        raise ForbiddenError(refusal)

    # A drain refuses new work, and waits for what has begun. Calls that start no work are answered until the exit.
    server = context.server
    starts_work = access == "key" and not (context.route and context.route.follows_generation)
    if server.is_draining and (starts_work or access == "control"):
        raise UnavailableError("the server is shutting down")
    if not starts_work:
        return await handler(request)
    server.open_calls += 1
    try:
        return await handler(request)
    finally:
        server.open_calls -= 1


def _given_keys(request: web.Request) -> list[str]:
    keys = []
    for header in _KEY_HEADERS:
        value = request.headers.get(header, "").strip()
        scheme, _, credentials = value.partition(" ")
        keys.append(credentials.strip() if scheme.lower() == "bearer" else value)
    return [key for key in keys if key]


def _identify(request: web.Request, keys: list[str]) -> None:
    """Set the caller's tenant, by the API key or, where no key is needed, by the client's address."""
    context = request[CONTEXT]
    caller = context.caller
    caller.tenant = context.server.keyring.identify(keys, caller.address)
    if caller.tenant.is_address:
        other_headers = [*request.headers.getall("Forwarded", ()), *request.headers.getall("X-Real-IP", ())]
        caller.forwarding_digest = forwarding_digest(request.headers.getall("X-Forwarded-For", ()), other_headers)


def may_watch(request: web.Request) -> bool:
    """Whether the caller may use the routes that show every tenant's activity."""
    return not _admin_refusal(request, changes_server=False)


def may_control(request: web.Request) -> bool:
    """Whether the caller may use the routes that change the server."""
    return not _admin_refusal(request, changes_server=True)


def _admin_refusal(request: web.Request, changes_server: bool) -> str:
    """Why the caller may not use an admin route, if so. It needs no key if the server has none and it is local."""
    context = request[CONTEXT]
    if context.caller.tenant.policy.is_admin:
        return ""
    if context.server.keyring.has_keys:
        return "this route needs an admin key"
    if not context.server.is_private or any(name in request.headers for name in _PROXY_HEADERS):
        return (
            "this route needs an admin key, unless the server listens on loopback with no proxy: "
            "start it with --admin-key, and with --allow-anonymous if other clients are to need no key"
        )
    if changes_server and any(name in request.headers for name in _BROWSER_HEADERS):
        return "a web page needs an admin key to control workers or models: start the server with --admin-key"
    return ""
