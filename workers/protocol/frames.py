"""The frames between the daemon and a worker, and their msgpack form.

The daemon sends `CommandFrame`s, and a worker answers with `ReportFrame`s. Each record travels as a map from its
fields' names, and its types are checked on arrival. Both sides run the same release, so the form has no version.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import msgpack
import msgspec

from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.images import ImageSpan
from treadle.workers.protocol.page_store import StoreCommand, StoreReply
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.status import WorkerStatus


@dataclass(frozen=True, slots=True)
class Frame:
    """A record that can be sent as bytes."""

    def pack(self) -> bytes:
        return msgpack.packb(msgspec.to_builtins(self, builtin_types=(bytes,)))

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return msgspec.msgpack.decode(packed, type=cls)


@dataclass(frozen=True, slots=True)
class PageClaim:
    """Asks a worker to start a request that waits for KV pages, by preempting `victims` in order until it fits.

    If all of them would not be enough, none is preempted.
    """

    request_id: int
    victims: tuple[int, ...]  # request ids, in the order in which they are to give way


@dataclass(frozen=True, slots=True)
class CommandFrame(Frame):
    """A frame to a worker, which takes its fields in order. A command for a request that has ended does nothing."""

    submit: tuple[EngineRequest, ...] = ()
    cancel: tuple[int, ...] = ()  # request ids
    preempt: tuple[int, ...] = ()  # request ids. Each ends here with `Finish.is_preempted`
    page_claims: tuple[PageClaim, ...] = ()
    store_commands: tuple[StoreCommand, ...] = ()  # only for a worker whose status has a `store`
    max_threads: int | None = None  # from now on, so that it shares the cores with other models' workers

    def pack(self) -> bytes:
        """An image's pixels go only once, though each choice of a prompt has them."""
        sent: set[bytes] = set()

        def once(span: ImageSpan) -> bytes:
            is_repeat = span.digest in sent
            sent.add(span.digest)
            return b"" if is_repeat else span.pixels

        return Frame.pack(self._with_pixels(once))

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        pixels: dict[bytes, bytes] = {}
        return msgspec.msgpack.decode(packed, type=cls)._with_pixels(
            lambda span: pixels.setdefault(span.digest, span.pixels)
        )

    def _with_pixels(self, pixels_of: Callable[[ImageSpan], bytes]) -> Self:
        if not any(request.images for request in self.submit):
            return self
        submit = tuple(
            replace(request, images=tuple(replace(span, pixels=pixels_of(span)) for span in request.images))
            for request in self.submit
        )
        return replace(self, submit=submit)


@dataclass(frozen=True, slots=True)
class ReportFrame(Frame):
    """A frame from a worker, with at most one event for each request."""

    status: WorkerStatus
    events: tuple[GenerationEvent, ...] = ()
    store_replies: tuple[StoreReply, ...] = ()
