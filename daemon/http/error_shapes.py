"""The JSON of an error, in the shape that each API's clients read.

The shape goes by the request's path, not its route, so that a path with no route is refused in its client's shape.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from treadle.daemon.fields.json_body import Json
from treadle.daemon.http.responses import json_line, sse_event

KOBOLD_PATHS = ("/api/v1/", "/api/latest/", "/api/extra/")

_OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    501: "not_supported_error",
    503: "unavailable_error",
}
_KOBOLD_TYPES = {
    401: "unauthorized",
    403: "unauthorized",
    404: "not_found",
    429: "service_unavailable",
    500: "server_error",
    503: "service_unavailable",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


@dataclass(frozen=True, slots=True)
class ErrorReport:
    """What a client is told of a failure."""

    status: int
    message: str
    param: str | None = None  # the request's field that is at fault
    details: Json = field(default_factory=dict)  # further members, as `FieldError` has them


@dataclass(frozen=True, slots=True)
class ErrorShape:
    """How one API reports an error."""

    body: Callable[[ErrorReport], Json]
    stream_event: Callable[[Json], str]  # frames that body as the end of a stream
    busy_status: int = 429


def shape_for(path: str) -> ErrorShape:
    return next((shape for prefixes, shape in _SHAPES_BY_PREFIX if path.startswith(prefixes)), _OPENAI)


def _openai_body(report: ErrorReport) -> Json:
    """llama-server's clients read this too."""
    error_type = _OPENAI_TYPES.get(report.status, "invalid_request_error")
    error = {"code": report.status, "message": report.message, "type": error_type, "param": report.param}
    return {"error": error | report.details}


def _kobold_body(report: ErrorReport) -> Json:
    """It has OpenAI's shape too, since SillyTavern shows only `error.message`."""
    detail = {"msg": report.message, "type": _KOBOLD_TYPES.get(report.status, "bad_input")}
    return _openai_body(report) | {"detail": detail}


def _kobold_event(body: Json) -> str:
    return sse_event(body | {"token": "", "finish_reason": "error"}, "message")


def _anthropic_body(report: ErrorReport) -> Json:
    message = report.message
    if "n_prompt_tokens" in report.details:  # Coding agents compact their conversation when they read these words.
        most_tokens = report.details["n_ctx"] - 1  # An answer needs one.
        message = f"prompt is too long: {report.details['n_prompt_tokens']} tokens > {most_tokens} maximum"
    error_type = _ANTHROPIC_TYPES.get(report.status, "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": message}}


_OPENAI = ErrorShape(_openai_body, sse_event)
_SHAPES_BY_PREFIX = (  # The first match counts.
    (KOBOLD_PATHS, ErrorShape(_kobold_body, _kobold_event, busy_status=503)),
    (("/api/",), ErrorShape(lambda report: {"error": report.message}, json_line)),  # Ollama
    (("/v1/messages",), ErrorShape(_anthropic_body, lambda body: sse_event(body, "error"))),
)
