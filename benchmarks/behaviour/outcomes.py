"""Turns a reply or a finished command into an outcome: plain JSON that is the same in every run of one tree.

An error's message is wrapped as {"wording": message}, which `compare` allows to change.
"""

import json
import re
from collections.abc import Iterator
from subprocess import CompletedProcess
from typing import Any

from benchmarks.behaviour.client import HttpReply

WORDING = "wording"
# Of these keys' values only the type is kept: clocks, and what the machine decides.
VARYING_KEYS = re.compile(
    r"created|(created|modified|expires)_at|\w+_duration|pid|node|kernels|uptime|idletime|last_process|last_eval|time|request_id"
    r"|(\w+_)?(ms|seconds|per_second)"
)
# These vary too when requests run at once, since they depend on which came first.
ORDER_DEPENDENT_KEYS = frozenset({"id_slot", "cache_n", "prompt_n", "cached_tokens", "cache"})
# These are present only if the engine had rows to spare for a draft.
DRAFT_KEYS = frozenset({"draft_n", "draft_n_accepted"})
# In a stream, the values of these keys are pieces of one string or list.
STREAMED_KEYS = frozenset(
    {"content", "text", "token", "reasoning_content", "reasoning", "arguments"}
    | {"tokens", "completion_probabilities", "token_logprobs", "top_logprobs", "text_offset"}
)


def reply_outcome(reply: HttpReply, *, ran_alone: bool = False) -> dict[str, Any]:
    """A reply's status and body. A stream is joined, because where its events are cut depends on timing."""
    content_type = reply.headers.get("content-type", "")
    if content_type.startswith("text/event-stream"):
        body = _joined_stream(reply.text)
    elif content_type.startswith("application/json") and reply.text:
        body = reply.json()
    else:
        body = reply.text
    if reply.status >= 400:
        return {"status": reply.status, "body": _with_wording_marked(body)}
    return {"status": reply.status, "body": without_varying(body, ran_alone=ran_alone)}


def command_outcome(result: CompletedProcess[str]) -> dict[str, Any]:
    """A command's exit status and complaint. The flags, variables and files that it names may not change."""
    complaint = result.stderr.strip()
    if complaint.startswith("{"):
        complaint = " ".join(f"(JSON) {json.loads(line)['message']}" for line in complaint.splitlines())
    names = re.findall(r"(?<![\w-])--[a-z][\w-]*|\b(?:TREADLE|LLAMA)_\w+|\w+\.toml|\(JSON\)", complaint)
    return {"exit_status": result.returncode, "names": sorted(set(names)), WORDING: complaint}


def without_varying(value: Any, *, ran_alone: bool) -> Any:
    """A copy in which whatever varies between runs is replaced by its type."""
    if isinstance(value, list):
        return [without_varying(item, ran_alone=ran_alone) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for key, item in value.items():
        if key in DRAFT_KEYS and not ran_alone:
            continue
        if VARYING_KEYS.fullmatch(key) or (key in ORDER_DEPENDENT_KEYS and not ran_alone):
            kept[key] = f"<{type_name(item)}>"
        elif key == "id" and ("choices" in value or "function" in value) and isinstance(item, str):
            kept[key] = re.sub(r"[A-Za-z0-9]+$", lambda random: f"<{len(random[0])} characters>", item)
        else:
            kept[key] = without_varying(item, ran_alone=ran_alone)
    return kept


def type_name(value: Any) -> str:
    """A JSON value's type, with whole numbers told from floats."""
    return "null" if value is None else type(value).__name__


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every scalar, empty list and empty object inside a JSON value, with the path that leads to it."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    else:
        yield path, value


def stream_events(text: str) -> list[tuple[str, Any]]:
    """Each server-sent event's name, which may be empty, and its data. `[DONE]` stays a string."""
    events = []
    for name, data in re.findall(r"^(?:event: (.*)\n)?data: (.*)\n\n", text, re.MULTILINE):
        events.append((name, data if data == "[DONE]" else json.loads(data)))
    return events


def _joined_stream(text: str) -> dict[str, Any]:
    events = stream_events(text)
    joined: list[Any] = []
    for _, data in events:
        if data != "[DONE]":
            joined = _joined_by_index(joined, [data])
    return {
        "event_names": sorted({name for name, _ in events}),
        "ends_with_done": bool(events) and events[-1][1] == "[DONE]",
        "joined": joined,
    }


def _joined(earlier: Any, later: Any, key: str = "") -> Any:
    """What two events say together under one key. Pieces are put end to end, and otherwise the later value wins."""
    if later is None:
        return earlier
    if key in ("choices", "tool_calls"):
        return _joined_by_index(earlier or [], later)
    if isinstance(later, dict):
        earlier = earlier or {}
        return earlier | {name: _joined(earlier.get(name), item, name) for name, item in later.items()}
    if key in STREAMED_KEYS and earlier is not None:
        return earlier + later
    return later


def _joined_by_index(earlier: list[Any], later: list[Any]) -> list[Any]:
    by_index = {item.get("index", 0): item for item in earlier}
    for item in later:
        index = item.get("index", 0)
        by_index[index] = _joined(by_index.get(index), item)
    return [by_index[index] for index in sorted(by_index)]


def _with_wording_marked(error: Any) -> Any:
    if not isinstance(error, dict):
        return error
    return {
        key: {WORDING: value} if key in ("message", "msg") else _with_wording_marked(value)
        for key, value in error.items()
    }
