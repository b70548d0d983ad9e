"""One streamed request, timed on the event loop's clock. Every event passes through here, so it does little."""

import asyncio
import json
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from treadle.daemon.loadtest.faults import FaultError, complaint, explained, message_in
from treadle.daemon.loadtest.settings import Json

MAX_EVENT_BYTES = 16 << 20
COMPLAINT_BYTES = 4096
RECEIVE_BYTES = 32 << 10  # with asyncio's 256 KiB, malloc maps fresh pages for every read: a quarter of an event's cost
SLOW_BYTES, SLOW_SECONDS = 512, 0.1  # a slow reader's mouthful, and its pause
PROMPT_TOLERANCE = 0.02
FAILED_FINISHES = ("error", "abort")  # as vLLM and SGLang end an answer that they gave up on
_decode = json.JSONDecoder().raw_decode


@dataclass(slots=True)
class Job:
    """A request to make, and how its client behaves."""

    body: Json  # has `messages` or `prompt`
    output_tokens: int
    group: str
    prompt_tokens: int | None = None  # what it should come to, where that is known
    is_exact: bool = True  # whether the answer must have `output_tokens`
    leaves_after: int | None = None  # arrivals of text
    is_slow: bool = False
    follow: Callable[[str], "Job"] | None = None  # the next turn, given this one's answer
    line: int | None = None  # of a replay file
    is_fresh: bool = True  # false where the prompt is meant to be in the server's cache


@dataclass(slots=True)
class Sample:
    """What became of a request. Times are the loop's, in seconds."""

    group: str
    due: float
    is_timed: bool = True  # false where the client itself sets the pace
    wanted_prompt: int | None = None
    wanted_output: int | None = None
    line: int | None = None
    is_fresh: bool = True
    outcome: str = "cancelled"  # or "completed", "left" or "error"
    cause: str = ""
    message: str = ""
    first: float | None = None  # text arrived
    latest: float = 0  # text arrived
    finished: float | None = None  # a finish reason arrived
    ended: float = 0
    gaps: "array[float]" = field(default_factory=lambda: array("f"))
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None

    @property
    def has_wrong_length(self) -> bool:
        """Whether the server's usage shows an answer of another length than was asked for."""
        return None not in (self.wanted_output, self.output_tokens) and self.output_tokens != self.wanted_output

    @property
    def prompt_excess(self) -> int:
        """The tokens by which the server's count of the prompt is over or under what was meant, or 0 if it is close."""
        if not (self.prompt_tokens and self.wanted_prompt):
            return 0
        excess = self.prompt_tokens - self.wanted_prompt
        return excess if abs(excess) > max(2, PROMPT_TOLERANCE * self.wanted_prompt) else 0

    def times(self) -> dict[str, float | None]:
        """Of a completed request, by the names of an objective's limits. None where there is nothing to measure."""
        last = max(self.latest, self.finished or 0) or self.ended
        first = last if self.first is None else self.first
        steps = (self.output_tokens or 0) - 1
        return {
            "first": first - self.due,
            "token": (last - first) / steps if steps > 0 else None,
            "gap": max(self.gaps, default=None),
            "total": self.ended - self.due,
        }


async def stream(
    session: aiohttp.ClientSession,
    url: str,
    body: Json,
    job: Job,
    sample: Sample,
    timeout_seconds: float,
    may_dawdle: Callable[[], bool] = lambda: True,
) -> str:
    """Fills in `sample`. Returns the answer, if a turn follows it."""
    pieces: list[str] | None = [] if job.follow else None
    try:
        async with (
            asyncio.timeout(timeout_seconds),
            session.post(url, data=json.dumps(body).encode(), allow_redirects=False) as response,
        ):
            if response.status != 200:
                message = complaint(await read_up_to(response, COMPLAINT_BYTES))
                raise FaultError(f"http_{response.status}", message or response.reason or "")
            if response.content_type != "text/event-stream":
                raise FaultError("bad_stream", f"the answer is {response.content_type}, not a stream of events")
            with suppress(AttributeError):  # an answer that came whole has no connection left
                response.connection.transport.max_size = RECEIVE_BYTES  # type: ignore[union-attr]
            sample.outcome = await _read(response.content, job, sample, pieces, may_dawdle)
    except (FaultError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, UnicodeError) as error:
        sample.outcome = "error"
        sample.cause, sample.message = explained(error, timeout_seconds)
    finally:
        sample.ended = asyncio.get_running_loop().time()
    return "".join(pieces or ())


async def _read(
    content: aiohttp.StreamReader, job: Job, sample: Sample, pieces: list[str] | None, may_dawdle: Callable[[], bool]
) -> str:
    clock, rest = asyncio.get_running_loop().time, b""
    while data := await (content.read(SLOW_BYTES) if job.is_slow else content.readany()):
        now, has_text, is_done = clock(), False, False
        *lines, rest = (rest + data).split(b"\n")
        if len(rest) > MAX_EVENT_BYTES:
            raise FaultError("bad_stream", f"an event is over {MAX_EVENT_BYTES >> 20} MiB")
        for line in lines:
            if not line.startswith(b"data:") or not (payload := line[5:].strip()):
                continue
            if payload == b"[DONE]":
                is_done = True
            elif text := _take(payload, sample, now):
                has_text = True
                if pieces is not None:
                    pieces.append(text)
        if has_text:  # events that arrive together are one arrival to a reader
            if sample.first is None:
                sample.first = now
            else:
                sample.gaps.append(now - sample.latest)
            sample.latest = now
        if is_done:
            if sample.first is None and sample.finished is None and not sample.output_tokens:
                raise FaultError("cut_short", "the stream ended with no text, no tokens and no finish reason")
            return "completed"
        if has_text and job.leaves_after is not None and len(sample.gaps) + 1 >= job.leaves_after:
            return "left"
        if job.is_slow and may_dawdle():
            await asyncio.sleep(SLOW_SECONDS)
    if sample.finished is None:
        raise FaultError("cut_short", "the stream ended with no finish reason and no [DONE]")
    return "completed"


def _take(payload: bytes, sample: Sample, now: float) -> str:
    """Notes what an event says, and returns its text."""
    try:
        event = _decode(payload.decode("utf-8", "replace"))[0]
        if event.get("error"):
            raise FaultError("stream_error", message_in(event))
        if usage := event.get("usage"):
            sample.prompt_tokens = _count(usage.get("prompt_tokens"))
            sample.output_tokens = _count(usage.get("completion_tokens"))
            sample.cached_tokens = _count((usage.get("prompt_tokens_details") or {}).get("cached_tokens"))
        if not (choices := event.get("choices")):
            return ""
        choice = choices[0]
        if reason := choice.get("finish_reason"):
            if reason in FAILED_FINISHES:
                raise FaultError("stream_error", f"the finish reason is {reason}")
            sample.finished = now
        if delta := choice.get("delta"):
            text = delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning")
            return str(text or delta.get("tool_calls") or "")
        return str(choice.get("text") or "")
    except (ValueError, AttributeError, LookupError, TypeError, RecursionError):
        shown = payload[:COMPLAINT_BYTES].decode("utf-8", "replace")
        raise FaultError("bad_stream", f"an event is not in OpenAI's form: {shown}") from None


def _count(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 0 <= value < 2**40 else None


async def read_up_to(response: aiohttp.ClientResponse, size_bytes: int) -> bytes:
    try:
        return await response.content.readexactly(size_bytes)
    except asyncio.IncompleteReadError as short:
        return short.partial
