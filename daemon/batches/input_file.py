"""Reads a batch's input, one line at a time. A line that is at fault still becomes a `BatchLine`, which says why."""

import hashlib
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from treadle.daemon.fields.json_body import decode_body
from treadle.daemon.offline.routes import OFFLINE_ROUTES
from treadle.workers.protocol.errors import InputError

MAX_LINE_CHARACTERS = 64 << 20
MAX_ID_CHARACTERS = 1024
_ABSENT = msgspec.Raw()

CustomId = str | int


@dataclass(frozen=True, slots=True)
class BatchLine:
    """One request of a batch."""

    number: int  # of its line, from 1
    digest: str  # of its text, by which a later run knows it for the same
    custom_id: CustomId | None = None  # None if it has no usable one
    fault: str = ""  # why it cannot be sent
    path: str = ""
    body: bytes = b""
    prefix_order: bytes = b""  # Sorting by this puts prompts that begin alike together.


class _LineFields(msgspec.Struct):
    custom_id: Any = None
    method: Any = "POST"
    url: Any = None
    body: msgspec.Raw = _ABSENT


class _BodyFields(msgspec.Struct):
    """What is needed of a body before it is sent. The raw fields are in the order in which they make a prompt."""

    stream: Any = None
    model: msgspec.Raw = _ABSENT
    lora: msgspec.Raw = _ABSENT
    tools: msgspec.Raw = _ABSENT
    instructions: msgspec.Raw = _ABSENT
    messages: msgspec.Raw = _ABSENT
    prompt: msgspec.Raw = _ABSENT
    input: msgspec.Raw = _ABSENT
    query: msgspec.Raw = _ABSENT


def read_lines(path: Path) -> Iterator[BatchLine]:
    for number, text in _numbered_texts(path):
        yield _parse_line(number, text)


def count_lines(path: Path) -> int | None:
    """How many requests the input holds, or None if it is a pipe, which can be read only once."""
    return sum(1 for _ in _numbered_texts(path)) if path.is_file() else None


def _numbered_texts(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank. One that is too long is cut just past the limit."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.peek(4))
        file = io.TextIOWrapper(raw, encoding, errors="surrogateescape" if encoding.startswith("utf-8") else "replace")
        for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            rest = text
            while rest and not rest.endswith("\n"):
                rest = file.readline(MAX_LINE_CHARACTERS)
            if text.strip():
                yield number, text.removesuffix("\n")


def _parse_line(number: int, text: str) -> BatchLine:
    stripped = text.strip().removeprefix("\ufeff")  # Files that are joined each bring their byte order mark.
    line = BatchLine(number, hashlib.blake2b(stripped.encode(errors="replace"), digest_size=8).hexdigest())
    try:
        if len(text) > MAX_LINE_CHARACTERS:
            raise InputError(f"it is longer than {MAX_LINE_CHARACTERS:,} characters")
        fields = _decode_line(stripped.encode())
        if type(fields.custom_id) not in (str, int) or len(str(fields.custom_id)) > MAX_ID_CHARACTERS:
            raise InputError(f"custom_id must be a string of at most {MAX_ID_CHARACTERS:,} characters, or an integer")
        line = replace(line, custom_id=fields.custom_id)
        return _with_request(line, fields)
    except InputError as error:
        fault = str(error)
    except UnicodeError:
        fault = "it is not UTF-8: save the file in that encoding"
    except RecursionError:
        fault = "it is nested too deeply"
    except ValueError as error:
        fault = f"it is not a JSON object on one line: {error}"
    return replace(line, fault=f"line {number}: {fault}")


def _decode_line(raw: bytes) -> _LineFields:
    try:
        return msgspec.json.decode(raw, type=_LineFields)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        json.loads(raw)  # It raises for all but NaN and half a surrogate pair, which Python programs do write.
        mended = decode_body(raw)  # as over HTTP: the first is refused by name, and the second replaced
        return msgspec.json.decode(msgspec.json.encode(mended), type=_LineFields)


def _with_request(line: BatchLine, fields: _LineFields) -> BatchLine:
    if fields.method not in ("POST", "post"):
        raise InputError("method must be POST")
    if not isinstance(fields.url, str) or fields.url not in OFFLINE_ROUTES:
        raise InputError(f"url must be one of {', '.join(OFFLINE_ROUTES)}")
    body = bytes(fields.body)
    if not body.startswith(b"{"):
        raise InputError("body must be an object")
    stream, *prompt_fields = msgspec.structs.astuple(msgspec.json.decode(body, type=_BodyFields))
    if stream:
        raise InputError("stream must be false in a batch")
    return replace(line, path=fields.url, body=body, prefix_order=b"\0".join(prompt_fields))
