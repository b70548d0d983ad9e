"""The middleware that gives each request its `RequestContext` and id, and writes its line in the log when it ends."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Mapping
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from treadle.daemon.generation.caller import Caller
from treadle.daemon.http.request_context import CONTEXT, CallFailure, RequestContext, ServerState, path_pattern
from treadle.daemon.http.routes import Route
from treadle.daemon.tenants.proxies import client_address

log = logging.getLogger(__name__)

ID_HEADER = "X-Request-Id"
CLIENT_LEFT = 499  # nginx's status for a client that closed the connection first

_SAFE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_START_OF_QUOTE = re.compile(r"""(?<!\w)'|["`:{\n]""")


def request_logger(server: ServerState, routes: Mapping[web.AbstractRoute, Route]) -> Middleware:
    @web.middleware
    async def log_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        context = RequestContext(server, routes.get(request.match_info.route), _caller(request, server))
        request[CONTEXT] = context
        status = 500
        try:
            response = await handler(request)
            status = response.status
            if server.is_draining:
                response.force_close()  # so that a load balancer sends the client's next call elsewhere
            return response
        except asyncio.CancelledError:
            status = CLIENT_LEFT
            raise
        finally:
            if context.failure and status == 200:
                status = context.failure.status
            server.response_counts[path_pattern(request) or "other", status] += 1
            _write_line(request, context, status)

    return log_request


async def add_request_id(request: web.Request, response: web.StreamResponse) -> None:
    if context := request.get(CONTEXT):
        response.headers[ID_HEADER] = context.caller.request_id


def log_unparsed_request(server: ServerState, address: str, status: int, cause: str) -> None:
    """Log and count the refusal of bytes that could not be parsed as an HTTP request."""
    server.response_counts["other", status] += 1
    log.info("request", extra={"fields": {"client": address, "status": status, "error": cause}})


def _caller(request: web.Request, server: ServerState) -> Caller:
    """The request's caller, whose key has yet to be checked."""
    given_id = request.headers.get(ID_HEADER, "")
    request_id = given_id if _SAFE_ID.fullmatch(given_id) else secrets.token_hex(8)
    forwarded_for = request.headers.getall("X-Forwarded-For", ())
    address = client_address(request.remote or "", forwarded_for, server.trusted_proxies)
    return Caller(server.keyring.unauthenticated, request_id, address)


def _write_line(request: web.Request, context: RequestContext, status: int) -> None:
    level = _level(context.route, status)
    if not log.isEnabledFor(level):
        return
    caller, failure = context.caller, context.failure
    fields = {
        "request_id": caller.request_id,
        "tenant": caller.tenant.name or None,
        "client": caller.address,
        "method": request.method,
        "route": path_pattern(request) or request.path[:100],
        "model": context.model_name,
        "status": status,
        "seconds": round(time.monotonic() - context.started_at, 4),
    }
    if caller.requests:
        fields |= _generation_fields(caller, context.started_at)
    fields["error"] = _without_users_text(failure) if failure else None
    log.log(level, "request", extra={"fields": fields})


def _without_users_text(failure: CallFailure) -> str:
    """A failure's cause, for the log. A 400's cause may quote the request, so it is cut at a quote or a colon."""
    if failure.status != 400:
        return failure.cause
    return _START_OF_QUOTE.split(failure.cause, maxsplit=1)[0].rstrip()


def _level(route: Route | None, status: int) -> int:
    kind = route.logging if route else "always"
    if kind == "probe" or (kind == "polled" and status < 400):
        return logging.DEBUG
    return logging.ERROR if status == 500 else logging.INFO


def _generation_fields(caller: Caller, started_at: float) -> dict[str, Any]:
    waits = [routed.queued_seconds for routed in caller.requests if routed.queued_seconds is not None]
    return {
        "requests": len(caller.requests),
        "prompt_tokens": sum(len(routed.request.prompt) for routed in caller.requests),
        "cached_tokens": caller.cached_tokens,
        "generated_tokens": sum(len(routed.tokens) for routed in caller.requests),
        "queue_seconds": round(max(waits), 4) if waits else None,
        "first_token_seconds": None if caller.first_token_at is None else round(caller.first_token_at - started_at, 4),
    }
