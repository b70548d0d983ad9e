"""Turns errors into statuses and JSON. OpenAI's clients and llama-server's read `error`, and KoboldCpp's `detail`."""

from math import ceil
from typing import Any

from aiohttp import web

from treadle.daemon.accounting.account import RateLimitError
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.http.responses import sse_event
from treadle.daemon.routing.router import QueueFullError, UnavailableError
from treadle.workers.protocol.errors import InputError, TreadleError


class UnknownKeyError(TreadleError):
    """The request has no key, or a wrong one."""


class ForbiddenError(TreadleError):
    """The caller may not use this route."""


class NotFoundError(TreadleError):
    """The route exists, but the thing that the path names, such as a worker, does not."""


RETRY_SECONDS = 1
STATUSES = {
    InputError: 400,
    UnknownKeyError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    QueueFullError: 429,
    RateLimitError: 429,
    UnavailableError: 503,
}
OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}
# The shape goes by the path and not by the route, so that a path which has no route is refused in its client's shape.
KOBOLD_PATHS = ("/api/v1/", "/api/latest/", "/api/extra/")
KOBOLD_TYPES = {
    401: "unauthorized",
    403: "unauthorized",
    404: "not_found",
    429: "service_unavailable",
    500: "server_error",
    503: "service_unavailable",
}


def status_of(error: Exception) -> int:
    return next((status for error_type, status in STATUSES.items() if isinstance(error, error_type)), 500)


def error_response(status: int, message: str, field: str | None = None, path: str = "", **details: Any) -> web.Response:
    """The response to a request for `path` that has failed. `details` go into the body's `error`."""
    if status == 429 and path.startswith(KOBOLD_PATHS):
        status = 503  # which is what KoboldCpp's clients take to mean busy
    headers = {}
    if status in (429, 503):
        headers["Retry-After"] = str(RETRY_SECONDS)
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return web.json_response(_error_body(status, message, field, path, details), status=status, headers=headers)


def response_for(error: TreadleError, path: str) -> web.Response:
    if isinstance(error, FieldError):
        return error_response(status_of(error), str(error), error.field, path, **error.details)
    response = error_response(status_of(error), str(error), path=path)
    if isinstance(error, RateLimitError):
        response.headers["Retry-After"] = str(max(RETRY_SECONDS, ceil(error.retry_seconds)))
    return response


def error_event(error: TreadleError, path: str) -> str:
    """The last event of a stream that has failed."""
    body = _error_body(status_of(error), str(error), None, path, {})
    if path.startswith(KOBOLD_PATHS):
        return sse_event(body | {"token": "", "finish_reason": "error"}, "message")
    return sse_event(body)


def _error_body(status: int, message: str, field: str | None, path: str, details: Json) -> Json:
    """KoboldCpp's paths get both shapes, since SillyTavern shows only `error.message`."""
    error_type = OPENAI_TYPES.get(status, "invalid_request_error")
    body: Json = {"error": {"code": status, "message": message, "type": error_type, "param": field} | details}
    if path.startswith(KOBOLD_PATHS):
        body["detail"] = {"msg": message, "type": KOBOLD_TYPES.get(status, "bad_input")}
    return body
