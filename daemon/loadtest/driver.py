"""Streams one request, and times it on the event loop's clock. Every event passes through here, so it does little."""

import asyncio
import json
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import aiohttp

from treadle.daemon.loadtest.failures import BadResponseError, classify_failure, message_in_body, message_in_json
from treadle.daemon.loadtest.settings import Json

MAX_EVENT_BYTES = 16 << 20
MAX_ERROR_BYTES = 4096
RECEIVE_BYTES = 32 << 10  # with asyncio's 256 KiB, malloc maps fresh pages for every read: a quarter of an event's cost
# A slow client reads this much at a time, and then pauses.
SLOW_READ_BYTES = 512
SLOW_PAUSE_SECONDS = 0.1
PROMPT_TOLERANCE = 0.02  # the share by which a prompt's length may differ from what was meant
FAILED_FINISH_REASONS = ("error", "abort")  # as vLLM and SGLang end an answer that they gave up on
_decode_json = json.JSONDecoder().raw_decode

RequestOutcome = Literal["completed", "left", "error", "cancelled"]  # "left": the client disconnected on purpose


@dataclass(slots=True)
class BenchRequest:
    """A request to send, and how its client behaves."""

    body: Json  # has `messages` or `prompt`
    output_tokens: int
    group: str  # the report has figures for each group
    prompt_tokens: int | None = None  # what the prompt should come to, where that is known
    has_exact_length: bool = True  # whether the answer must have `output_tokens`
    disconnect_after_chunks: int | None = None  # a chunk is the text that one read brings
    is_slow: bool = False  # whether the client reads slowly
    next_turn: Callable[[str], "BenchRequest"] | None = None  # makes the next request from this one's answer
    replay_line: int | None = None
    expects_cache_miss: bool = True  # false where the prompt is meant to be in the server's prefix cache


@dataclass(slots=True)
class BenchResult:
    """What became of a request. Times are the event loop's, in seconds, and token counts are the server's."""

    group: str
    due_at: float  # latencies count from here, even if the request was sent late
    is_timed: bool = True  # false where the client itself sets the pace
    expected_prompt_tokens: int | None = None
    expected_output_tokens: int | None = None
    replay_line: int | None = None
    expects_cache_miss: bool = True
    outcome: RequestOutcome = "cancelled"
    error_cause: str = ""
    error_message: str = ""
    first_text_at: float | None = None
    last_text_at: float = 0
    finish_reason_at: float | None = None
    ended_at: float = 0
    gap_seconds: "array[float]" = field(default_factory=lambda: array("f"))  # between chunks of text
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None

    @property
    def has_wrong_length(self) -> bool:
        """Whether the server's usage shows an answer of another length than was asked for."""
        if self.expected_output_tokens is None or self.output_tokens is None:
            return False
        return self.output_tokens != self.expected_output_tokens

    @property
    def excess_prompt_tokens(self) -> int:
        """The tokens by which the server's count of the prompt is over or under what was meant, or 0 if it is close."""
        if not (self.prompt_tokens and self.expected_prompt_tokens):
            return 0
        excess = self.prompt_tokens - self.expected_prompt_tokens
        tolerance = max(2, PROMPT_TOLERANCE * self.expected_prompt_tokens)
        return excess if abs(excess) > tolerance else 0

    def latencies(self) -> dict[str, float | None]:
        """A completed request's latencies, by the names of an objective's limits. None where there is none to measure.

        They are the time to first token, the time per output token, the longest gap and the end-to-end time.
        """
        last_at = max(self.last_text_at, self.finish_reason_at or 0) or self.ended_at
        first_at = last_at if self.first_text_at is None else self.first_text_at
        decode_steps = (self.output_tokens or 0) - 1
        return {
            "first": first_at - self.due_at,
            "token": (last_at - first_at) / decode_steps if decode_steps > 0 else None,
            "gap": max(self.gap_seconds, default=None),
            "total": self.ended_at - self.due_at,
        }


async def stream_request(
    session: aiohttp.ClientSession,
    url: str,
    body: Json,
    request: BenchRequest,
    result: BenchResult,
    timeout_seconds: float,
    may_read_slowly: Callable[[], bool],
) -> str:
    """Posts `body`, reads the stream and fills in `result`. Returns the answer's text, if another turn needs it."""
    answer_pieces: list[str] | None = [] if request.next_turn else None
    try:
        async with (
            asyncio.timeout(timeout_seconds),
            session.post(url, data=json.dumps(body).encode(), allow_redirects=False) as response,
        ):
            if response.status != 200:
                message = message_in_body(await read_up_to(response, MAX_ERROR_BYTES))
                raise BadResponseError(f"http_{response.status}", message or response.reason or "")
            if response.content_type != "text/event-stream":
                raise BadResponseError("bad_stream", f"the answer is {response.content_type}, not a stream of events")
            with suppress(AttributeError):  # an answer that came whole has no connection left
                response.connection.transport.max_size = RECEIVE_BYTES  # type: ignore[union-attr]
            result.outcome = await _read_events(response.content, request, result, answer_pieces, may_read_slowly)
    except (BadResponseError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, UnicodeError) as error:
        result.outcome = "error"
        result.error_cause, result.error_message = classify_failure(error, timeout_seconds)
    finally:
        result.ended_at = asyncio.get_running_loop().time()
    return "".join(answer_pieces or ())


async def _read_events(
    content: aiohttp.StreamReader,
    request: BenchRequest,
    result: BenchResult,
    answer_pieces: list[str] | None,
    may_read_slowly: Callable[[], bool],
) -> RequestOutcome:
    """Reads server-sent events until the stream ends or the client leaves, and notes when text arrives."""
    clock = asyncio.get_running_loop().time
    partial_line = b""
    while data := await (content.read(SLOW_READ_BYTES) if request.is_slow else content.readany()):
        now = clock()
        has_text = False
        is_done = False
        *lines, partial_line = (partial_line + data).split(b"\n")
        if len(partial_line) > MAX_EVENT_BYTES:
            raise BadResponseError("bad_stream", f"an event is over {MAX_EVENT_BYTES >> 20} MiB")
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            payload = line[5:].strip()
            if not payload:
                continue
            if payload == b"[DONE]":
                is_done = True
            elif text := _record_event(payload, result, now):
                has_text = True
                if answer_pieces is not None:
                    answer_pieces.append(text)
        if has_text:  # events that arrive together are one chunk to a reader
            if result.first_text_at is None:
                result.first_text_at = now
            else:
                result.gap_seconds.append(now - result.last_text_at)
            result.last_text_at = now
        if is_done:
            if result.first_text_at is None and result.finish_reason_at is None and not result.output_tokens:
                raise BadResponseError("cut_short", "the stream ended with no text, no tokens and no finish reason")
            return "completed"
        if has_text and request.disconnect_after_chunks is not None:
            chunks = len(result.gap_seconds) + 1
            if chunks >= request.disconnect_after_chunks:
                return "left"
        if request.is_slow and may_read_slowly():
            await asyncio.sleep(SLOW_PAUSE_SECONDS)
    if result.finish_reason_at is None:
        raise BadResponseError("cut_short", "the stream ended with no finish reason and no [DONE]")
    return "completed"


def _record_event(payload: bytes, result: BenchResult, now: float) -> str:
    """Notes an event's usage and finish reason in `result`, and returns its text."""
    try:
        event = _decode_json(payload.decode("utf-8", "replace"))[0]
        if event.get("error"):
            raise BadResponseError("stream_error", message_in_json(event))
        if usage := event.get("usage"):
            result.prompt_tokens = _token_count(usage.get("prompt_tokens"))
            result.output_tokens = _token_count(usage.get("completion_tokens"))
            prompt_details = usage.get("prompt_tokens_details") or {}
            result.cached_tokens = _token_count(prompt_details.get("cached_tokens"))
        choices = event.get("choices")
        if not choices:
            return ""
        choice = choices[0]
        if reason := choice.get("finish_reason"):
            if reason in FAILED_FINISH_REASONS:
                raise BadResponseError("stream_error", f"the finish reason is {reason}")
            result.finish_reason_at = now
        if delta := choice.get("delta"):
            text = delta.get("content") or delta.get("reasoning_content") or delta.get("reasoning")
            return str(text or delta.get("tool_calls") or "")
        return str(choice.get("text") or "")
    except (ValueError, AttributeError, LookupError, TypeError, RecursionError):
        excerpt = payload[:MAX_ERROR_BYTES].decode("utf-8", "replace")
        raise BadResponseError("bad_stream", f"an event is not in OpenAI's form: {excerpt}") from None


def _token_count(value: Any) -> int | None:
    """A count from a server's usage, or None if it is not a plausible one."""
    return int(value) if type(value) in (int, float) and 0 <= value < 2**40 else None


async def read_up_to(response: aiohttp.ClientResponse, size_bytes: int) -> bytes:
    """A response's body, cut off at `size_bytes`."""
    try:
        return await response.content.readexactly(size_bytes)
    except asyncio.IncompleteReadError as short_read:
        return short_read.partial
