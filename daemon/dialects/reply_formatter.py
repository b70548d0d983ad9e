"""What a dialect does to turn a call's events into its reply."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from aiohttp import web

from treadle.daemon.fields.json_body import Json
from treadle.daemon.generation.request_group import Answer, IndexedEvent
from treadle.daemon.http.errors import error_event
from treadle.daemon.http.request_context import run_job
from treadle.daemon.system.thread_pools import LARGE_JOB_BYTES
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.protocol.events import GenerationEvent

# Rough sizes in JSON, by which a large reply is formatted off the event loop.
LOGPROB_BYTES = 80
EVENT_BYTES = 800


class TextChunkTemplate(NamedTuple):
    """A stream's chunk with a gap, for a text as a JSON string."""

    before: str
    after: str


class ReplyFormatter(ABC):
    """Formats the reply to one call, either whole or as a stream. The stream's methods return the text to send."""

    stream_content_type = "text/event-stream"

    @abstractmethod
    def whole_reply(self, answers: list[Answer]) -> Json | list[Json]: ...

    def stream_start(self) -> str:
        return ""

    @abstractmethod
    def stream_event(self, index: int, event: GenerationEvent, /) -> str:
        """For each event of the request at `index`, unless it holds nothing but the finish."""

    def text_template(self, index: int, /) -> TextChunkTemplate | None:
        """A quicker way to `stream_event`, if from now on this request's plain events give only their text in a chunk.

        Such events may then pass the formatter by. One with no text gives no chunk.
        """
        return None

    def stream_events(self, events: list[IndexedEvent]) -> str:
        """`stream_event` for those of these events that it is for."""
        return "".join(
            [
                self.stream_event(index, event)
                for index, event in events
                if event.text or event.tokens or not event.finish
            ]
        )

    @abstractmethod
    def stream_finish(self, answer: Answer) -> str:
        """For each request, after its last event."""

    def stream_end(self, answers: list[Answer]) -> str:
        return ""

    def stream_keep_alive(self) -> str:
        """For a stream that has been silent. It must be something that the dialect's clients count as activity."""
        return ": keep-alive\n\n"

    def stream_error(self, error: TreadleError, path: str) -> str:
        """For a stream that has failed, in place of its end."""
        return error_event(error, path)


async def format_events(request: web.Request, events: list[IndexedEvent], format: Callable[[], str]) -> bytes:
    """Run `format`, off the event loop if these events will make a lot of JSON."""
    size_bytes = sum([EVENT_BYTES + LOGPROB_BYTES * event.logprob_entries for _, event in events])
    if size_bytes > LARGE_JOB_BYTES:
        return await run_job(request, size_bytes, lambda: format().encode())
    return format().encode()
