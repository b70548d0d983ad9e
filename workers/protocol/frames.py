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
        return msgspec.convert(msgpack.unpackb(packed), cls, builtin_types=(bytes,))


@dataclass(frozen=True, slots=True)
class CommandFrame(Frame):
    """A frame to a worker, which takes the submissions first. Cancelling a request that has ended does nothing."""

    submit: tuple[EngineRequest, ...] = ()
    cancel: tuple[int, ...] = ()  # request ids


@dataclass(frozen=True, slots=True)
class ReportFrame(Frame):
    """A frame from a worker, with at most one event for each request."""

    status: WorkerStatus
    events: tuple[GenerationEvent, ...] = ()
