"""Why a request failed: a cause, by which the report counts errors, and a message."""

import errno
import json
import os
from typing import Any, NamedTuple

import aiohttp


class RequestFailure(NamedTuple):
    """An error as the report shows it."""

    cause: str  # such as "timeout" or "http_503"
    message: str


class BadResponseError(Exception):
    """A server refused a request, or its stream was faulty."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(cause, message)
        self.failure = RequestFailure(cause, message)


def message_in_body(body: bytes) -> str:
    """The message in an error response's body, or all of the body if it is not JSON."""
    text = body.decode("utf-8", "replace")
    try:
        return message_in_json(json.loads(text))
    except (ValueError, RecursionError):
        return text


def message_in_json(body: Any) -> str:
    """The message of an error in any of the usual forms, or else the JSON itself."""
    match body:
        case {"error": {"message": str(message)}} | {"error": str(message)} | {"message": str(message)}:
            return message
    return json.dumps(body)


def classify_failure(error: Exception, timeout_seconds: float) -> RequestFailure:
    """The cause and message to report for an exception that ended a request."""
    if isinstance(error, BadResponseError):
        return error.failure
    if isinstance(error, TimeoutError):
        return RequestFailure("timeout", f"no end after {timeout_seconds:g} s")
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL):
        return RequestFailure("harness", os.strerror(error.errno))
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.InvalidURL | UnicodeError):
        return RequestFailure("connect", str(error))
    if isinstance(error, aiohttp.ClientResponseError):
        return RequestFailure("bad_stream", f"the answer is not HTTP: {error.message}")
    return RequestFailure("cut_short", "the connection broke before the answer ended")
