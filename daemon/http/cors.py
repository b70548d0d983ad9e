"""The CORS and Host checks: they keep other sites' pages out, and tell browsers which pages may read a reply.

A browser sends a "simple" POST without asking first, and only hides the reply. So a foreign origin is refused outright.
"""

import logging

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from treadle.daemon.http.errors import error_response
from treadle.daemon.http.request_log import ID_HEADER
from treadle.daemon.tenants.access import AccessSettings, host_name

log = logging.getLogger(__name__)

PREFLIGHT_SECONDS = 600
MAX_LOGGED_REFUSALS = 32


class Cors:
    """The middleware and response headers for one server. `own_name` is the host that it was told to listen on."""

    def __init__(self, access: AccessSettings, own_name: str, checks_host: bool) -> None:
        self._access = access
        self._own_name = own_name.lower()
        self._checks_host = checks_host
        self._logged: set[str] = set()

    def middleware(self) -> Middleware:
        @web.middleware
        async def check_origin(request: web.Request, handler: Handler) -> web.StreamResponse:
            if refusal := self._refusal(request):
                # A page cannot read the refusal, so the log is where its user finds the cause.
                if refusal not in self._logged and len(self._logged) < MAX_LOGGED_REFUSALS:
                    self._logged.add(refusal)
                    log.warning("refused a request, because %s", refusal)
                return error_response(403, refusal, path=request.path)
            preflight = self._preflight(request)
            return await handler(request) if preflight is None else preflight

        return check_origin

    def _preflight(self, request: web.Request) -> web.Response | None:
        """The response to a browser's preflight request, or None if the request is not one."""
        asked = request.headers
        if request.method != "OPTIONS" or "Origin" not in asked or "Access-Control-Request-Method" not in asked:
            return None
        headers = {
            "Access-Control-Allow-Methods": self._access.methods,
            "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
        }
        # To a browser, * covers neither Authorization nor a request with credentials, so what it asks for is echoed.
        names = asked.get("Access-Control-Request-Headers", "") if self._access.headers == "*" else self._access.headers
        if names and names.isascii() and names.isprintable():
            headers["Access-Control-Allow-Headers"] = names
        if "Access-Control-Request-Private-Network" in asked:
            headers["Access-Control-Allow-Private-Network"] = "true"
        return web.Response(status=204, headers=headers)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """Add the CORS headers as any response starts, so that streams and errors have them too."""
        response.headers.add("Vary", "Origin")
        origin = request.headers.get("Origin", "")
        if origin and origin.isascii() and origin.isprintable() and not self._refusal(request):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = f"Retry-After, {ID_HEADER}"
            if self._access.credentials:
                response.headers["Access-Control-Allow-Credentials"] = "true"

    def _refusal(self, request: web.Request) -> str | None:
        """Why the request's Host or Origin is not allowed, if it is not."""
        host = request.headers.get("Host", "")
        origin = request.headers.get("Origin")
        if self._checks_host and host and host_name(host) != self._own_name and not self._access.allows_host(host):
            return f"this server does not answer to the name {host[:200]!a}: start it with --allowed-host NAME"
        # No page can forge Sec-Fetch-Site, which tells our own pages apart behind a proxy that rewrites Host.
        if origin is None or request.headers.get("Sec-Fetch-Site") == "same-origin":
            return None
        if not self._access.allows_origin(origin, host):
            return f"pages from {origin[:200]!a} may not use this server: start it with --cors-origin ORIGIN"
        return None
