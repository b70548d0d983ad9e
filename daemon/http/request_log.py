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
from treadle.daemon.generation.traces import TracedCall
from treadle.daemon.http.request_context import CONTEXT, CallFailure, RequestContext, ServerState, path_pattern
from treadle.daemon.http.routes import Route
from treadle.daemon.tenants.proxies import client_address

log = logging.getLogger(__name__)

ID_HEADER = "X-Request-Id"
CLIENT_LEFT = 499  # nginx's status for a client that closed the connection first

_SAFE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})(?P<trace_id>[0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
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
            _write_line(request, context, status, _trace(request, context, status))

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


def _trace(request: web.Request, context: RequestContext, status: int) -> str | None:
    """Send the call's trace, if traces are on and it generated anything. Returns the id of the trace that it is in."""
    tracer = context.server.tracer
    if tracer and context.caller.requests:
        call = TracedCall(context.caller, path_pattern(request), context.model_name or "", context.started_at, status)
        return tracer.send(call, request.headers)
    given = _TRACEPARENT.match(request.headers.get("traceparent", ""))
    return given["trace_id"] if given else None


def _write_line(request: web.Request, context: RequestContext, status: int, trace_id: str | None) -> None:
    level = _level(context.route, status)
    if not log.isEnabledFor(level):
        return
    caller, failure = context.caller, context.failure
    fields = {
        "request_id": caller.request_id,
        "tenant": caller.tenant.name or None,
        "user": caller.user or None,
        "trace_id": trace_id,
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
    requests, usage = caller.requests, caller.usage
    now = time.monotonic()
    waits = (
        now - routed.submitted_at if routed.queued_seconds is None else routed.queued_seconds for routed in requests
    )
    page_wait_seconds = max(routed.page_wait_seconds for routed in requests)
    workers = dict.fromkeys(str(stay.worker_id) for routed in requests for stay in routed.stays)
    return {
        "requests": len(requests),
        "worker": ",".join(workers) or None,
        "finish_reason": ",".join(caller.finish_reasons),
        "prompt_tokens": sum(len(routed.request.prompt) for routed in requests if routed.request.choice == 0),
        "cached_tokens": usage.cached_tokens,
        "restored_tokens": sum(finish.restored_tokens for finish in caller.finishes.values()),
        "generated_tokens": usage.generated_tokens,
        "prepare_seconds": round(requests[0].submitted_at - started_at, 4),
        "queue_seconds": round(max(waits), 4),
        "page_wait_seconds": round(page_wait_seconds, 4),
        "first_token_seconds": None if caller.first_token_at is None else round(caller.first_token_at - started_at, 4),
        "longest_pause_seconds": round(caller.longest_pause_seconds, 4),
        "preemptions": sum(routed.preemptions for routed in requests),
        "moves": sum(routed.failover.moves for routed in requests),
    }
