"""Why a request failed: a cause of the report's, and a message."""

import errno
import json
import os
from typing import Any

import aiohttp


class FaultError(Exception):
    """A cause and a message."""


def complaint(data: bytes) -> str:
    text = data.decode("utf-8", "replace")
    try:
        return message_in(json.loads(text))
    except (ValueError, RecursionError):
        return text


def message_in(body: Any) -> str:
    match body:
        case {"error": {"message": str(message)}} | {"error": str(message)} | {"message": str(message)}:
            return message
    return json.dumps(body)


def explained(error: Exception, timeout_seconds: float) -> tuple[str, str]:
    if isinstance(error, FaultError):
        return error.args[0], error.args[1]
    if isinstance(error, TimeoutError):
        return "timeout", f"no end after {timeout_seconds:g} s"
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL):
        return "harness", os.strerror(error.errno)
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.InvalidURL | UnicodeError):
        return "connect", str(error)
    if isinstance(error, aiohttp.ClientResponseError):
        return "bad_stream", f"the answer is not HTTP: {error.message}"
    return "cut_short", "the connection broke before the answer ended"
