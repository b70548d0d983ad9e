"""How a refusal reaches a client. OpenAI's clients and llama-server's both read this one shape."""

from typing import Any

from aiohttp import web

from treadle.daemon.router import QueueFullError, UnavailableError
from treadle.workers.errors import InputError, TreadleError

RETRY_SECONDS = 1
TYPES = {404: "not_found_error", 429: "rate_limit_error", 500: "server_error", 503: "unavailable_error"}


class FieldError(InputError):
    def __init__(self, field: str, complaint: str) -> None:
        super().__init__(f"{field} {complaint}")
        self.field = field


class GenerationError(TreadleError):
    """A worker could not finish a request that was in order."""


STATUSES = {InputError: 400, QueueFullError: 429, UnavailableError: 503}


def status_of(error: Exception) -> int:
    return next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 500)


def error_body(status: int, message: str, field: str | None = None) -> dict[str, Any]:
    kind = TYPES.get(status, "invalid_request_error")
    return {"error": {"code": status, "message": message, "type": kind, "param": field}}


def error_response(status: int, message: str, field: str | None = None) -> web.Response:
    headers = {"Retry-After": str(RETRY_SECONDS)} if status in (429, 503) else {}
    return web.json_response(error_body(status, message, field), status=status, headers=headers)
