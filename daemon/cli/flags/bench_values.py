"""The values of `treadle bench`'s flags, from their text."""

import os
import re
from pathlib import Path

import typer

from treadle.daemon.loadtest.replay import LIMIT_FIELDS, json_object
from treadle.daemon.loadtest.settings import MAX_TOKENS, Json, Span

LIMIT_NAMES = ("first", "token", "gap", "total")
PAGE_START = b"<!doctype html"
OWN_FIELDS = ("messages", "prompt", "model", "stream", "stream_options", "n", *LIMIT_FIELDS)
MAX_SECONDS = 30 * 86400
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}


def span(text: str | None, flag: str) -> Span | None:
    if text is None:
        return None
    if found := re.fullmatch(r"(\d{1,9})(?:\s*(?:-|:|\.\.)\s*(\d{1,9}))?", text.strip()):
        least, most = int(found[1]), int(found[2] or found[1])
        if 1 <= least <= most <= MAX_TOKENS:
            return least, most
    raise typer.BadParameter(
        f"give a number or a rising range such as 64-256, from 1 to {MAX_TOKENS:,}", param_hint=flag
    )


def seconds(text: str, flag: str, bare_unit: str | None = "s") -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]*)", text.strip().lower())
    unit_seconds = _UNIT_SECONDS.get(found[2] or bare_unit or "") if found else None
    if found and unit_seconds and 0 < float(found[1]) * unit_seconds <= MAX_SECONDS:
        return float(found[1]) * unit_seconds
    raise typer.BadParameter(f"{text!r} is not a time such as 50ms, 30s or 5m, of up to 30 days", param_hint=flag)


def limits(text: str) -> dict[str, float]:
    found = {}
    for part in text.split(","):
        name, _, value = (each.strip() for each in part.partition("="))
        if name not in LIMIT_NAMES or name in found:
            cause = f"give limits such as first=1s,token=50ms, naming each of {', '.join(LIMIT_NAMES)} at most once"
            raise typer.BadParameter(cause, param_hint="--objective")
        found[name] = seconds(value, "--objective", bare_unit=None)
    return found


def is_writable(path: Path) -> bool:
    try:
        if path.exists():
            return not path.is_dir() and os.access(path, os.W_OK)
        return path.parent.is_dir() and os.access(path.parent, os.W_OK)
    except OSError:  # a name that is too long, or a folder that may not be entered
        return False


def holds_other_data(path: Path) -> bool:
    """Whether a file is there that is neither empty nor an HTML page. Any input of the run would be such a file."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(PAGE_START)).lower() not in (b"", PAGE_START)
    except OSError:
        return False


def extra_fields(text: str | None) -> Json:
    try:
        body = {} if text is None else json_object(text)
        if taken := [name for name in OWN_FIELDS if name in body]:
            raise ValueError(f"{taken[0]} is set by the harness")
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--extra-body") from None
    return body
