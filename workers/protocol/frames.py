"""The frames between the daemon and a worker, and their msgpack form.

The daemon sends `CommandFrame`s, and a worker answers with `ReportFrame`s. Each record travels as a map from its
fields' names, and its types are checked on arrival. Both sides run the same release, so the form has no version.
"""

from dataclasses import dataclass
from typing import Self

import msgpack
import msgspec

from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.status import WorkerStatus


@dataclass(frozen=True, slots=True)
class Frame:
    """A record that can be sent as bytes."""

    def pack(self) -> bytes:
        return msgpack.packb(msgspec.to_builtins(self, builtin_types=(bytes,)))

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        fields = msgpack.unpackb(packed, strict_map_key=False)  # Some maps go by request id.
        return msgspec.convert(fields, cls, builtin_types=(bytes,))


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
    max_threads: int | None = None  # from now on, so that it shares the cores with other models' workers


@dataclass(frozen=True, slots=True)
class ReportFrame(Frame):
    """A frame from a worker, with at most one event for each request."""

    status: WorkerStatus
    events: tuple[GenerationEvent, ...] = ()
