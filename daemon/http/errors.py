"""Turns errors into statuses and responses. error_shapes.py has their JSON."""

from math import ceil
from typing import Any

from aiohttp import web

from treadle.daemon.accounting.account import RateLimitError
from treadle.daemon.fields.errors import FieldError, UnsupportedError
from treadle.daemon.http.error_shapes import ErrorReport, shape_for
from treadle.daemon.registry.names import UnknownModelError
from treadle.daemon.routing.router import QueueFullError, UnavailableError
from treadle.workers.protocol.errors import InputError, TreadleError


class UnknownKeyError(TreadleError):
    """The request has no key, or a wrong one."""


class ForbiddenError(TreadleError):
    """The caller may not use this route."""


class NotFoundError(TreadleError):
    """The route exists, but the thing that the path names, such as a worker, does not."""


class ConflictError(TreadleError):
    """An admin's change cannot be made to the daemon as it is now."""


RETRY_SECONDS = 1
STATUSES = {  # The first match counts.
    UnknownModelError: 404,
    InputError: 400,
    UnknownKeyError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    QueueFullError: 429,
    RateLimitError: 429,
    UnsupportedError: 501,
    UnavailableError: 503,
}


def status_of(error: Exception) -> int:
    return next((status for error_type, status in STATUSES.items() if isinstance(error, error_type)), 500)


def error_response(status: int, message: str, field: str | None = None, path: str = "", **details: Any) -> web.Response:
    """The response to a request for `path` that has failed. `details` go into the body's `error`."""
    shape = shape_for(path)
    if status == 429:
        status = shape.busy_status
    headers = {}
    if status in (429, 503):
        headers["Retry-After"] = str(RETRY_SECONDS)
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return web.json_response(shape.body(ErrorReport(status, message, field, details)), status=status, headers=headers)


def response_for(error: TreadleError, path: str) -> web.Response:
    if isinstance(error, FieldError):
        return error_response(status_of(error), str(error), error.field, path, **error.details)
    response = error_response(status_of(error), str(error), path=path)
    if isinstance(error, RateLimitError):
        response.headers["Retry-After"] = str(max(RETRY_SECONDS, ceil(error.retry_seconds)))
    return response


def error_event(error: TreadleError, path: str) -> str:
    """The last event of a stream that has failed."""
    shape = shape_for(path)
    return shape.stream_event(shape.body(ErrorReport(status_of(error), str(error))))
