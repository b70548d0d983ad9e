"""How a refusal reaches a client. OpenAI's clients and llama-server's read `error`, and KoboldCpp's `detail`."""

from math import ceil
from typing import Any

from aiohttp import web

from treadle.daemon.http.responses import sse
from treadle.daemon.routing.router import QueueFullError, UnavailableError
from treadle.daemon.tenants.keyring import LimitError
from treadle.workers.protocol.errors import InputError, TreadleError

RETRY_SECONDS = 1
TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}
KOBOLD_PATHS = ("/api/v1/", "/api/latest/", "/api/extra/")
KOBOLD_TYPES = {
    401: "unauthorized",
    403: "unauthorized",
    404: "not_found",
    429: "service_unavailable",
    500: "server_error",
    503: "service_unavailable",
}


class FieldError(InputError):
    """`more` goes into the error's body, where `type` replaces the usual one."""

    def __init__(self, field: str, complaint: str, **more: Any) -> None:
        super().__init__(f"{field} {complaint}")
        self.field, self.more = field, more


class GenerationError(TreadleError):
    """A worker could not finish a request that was in order."""


class UnknownKeyError(TreadleError):
    """The call has no key, or a wrong one."""


class ForbiddenError(TreadleError):
    """The caller may not use this route."""


class NotFoundError(TreadleError):
    """The route exists, and what it names does not."""


STATUSES = {
    InputError: 400,
    UnknownKeyError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    QueueFullError: 429,
    LimitError: 429,
    UnavailableError: 503,
}


def status_of(error: Exception) -> int:
    return next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 500)


def error_body(status: int, message: str, field: str | None = None, path: str = "", **more: Any) -> dict[str, Any]:
    """KoboldCpp's routes give both shapes, since SillyTavern shows only `error.message`."""
    kind = TYPES.get(status, "invalid_request_error")
    body: dict[str, Any] = {"error": {"code": status, "message": message, "type": kind, "param": field} | more}
    if path.startswith(KOBOLD_PATHS):
        body["detail"] = {"msg": message, "type": KOBOLD_TYPES.get(status, "bad_input")}
    return body


def error_response(status: int, message: str, field: str | None = None, path: str = "", **more: Any) -> web.Response:
    if status == 429 and path.startswith(KOBOLD_PATHS):
        status = 503  # which is what its clients take to mean busy
    headers = {"Retry-After": str(RETRY_SECONDS)} if status in (429, 503) else {}
    headers |= {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return web.json_response(error_body(status, message, field, path, **more), status=status, headers=headers)


def refusal(error: TreadleError, path: str) -> web.Response:
    field, more = (error.field, error.more) if isinstance(error, FieldError) else (None, {})
    response = error_response(status_of(error), str(error), field, path, **more)
    if isinstance(error, LimitError):
        response.headers["Retry-After"] = str(max(RETRY_SECONDS, ceil(error.retry_seconds)))
    return response


def error_event(error: TreadleError, path: str) -> str:
    """The end of a stream that has failed."""
    body = error_body(status_of(error), str(error), path=path)
    if path.startswith(KOBOLD_PATHS):
        return sse(body | {"token": "", "finish_reason": "error"}, "message")
    return sse(body)
