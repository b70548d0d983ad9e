"""What the daemon and a worker say to each other about the page store, which keeps KV pages in RAM and on disk."""

from array import array
from dataclasses import dataclass, replace
from typing import Literal, Self

from treadle.workers.protocol.images import ImageSpan
from treadle.workers.protocol.requests import EngineRequest

SlotAction = Literal["save", "restore", "erase"]


@dataclass(frozen=True, slots=True)
class SlotContents:
    """A finished request's tokens, with all else that its pages' keys depend on but their owner."""

    tokens: bytes = b""  # as int32
    cache_salt: str = ""
    images: tuple[ImageSpan, ...] = ()  # without their pixels

    @classmethod
    def of(cls, request: EngineRequest, answer: list[int]) -> Self:
        tokens = array("i", request.prompt)
        tokens.extend(answer)
        images = tuple(replace(span, pixels=b"") for span in request.images)
        return cls(tokens.tobytes(), request.full_cache_salt, images)

    @property
    def token_count(self) -> int:
        return len(self.tokens) // 4


@dataclass(frozen=True, slots=True)
class StoreCommand:
    """A command that gets one `StoreReply`. "flush" is answered once all that is unsaved now has been written."""

    action: SlotAction | Literal["flush"]
    owner: str = ""  # as in `EngineRequest.cache_owner`
    name: str = ""  # to save under, or to restore
    contents: SlotContents = SlotContents()  # to save or to erase
    id: int = 0


@dataclass(frozen=True, slots=True)
class StoreReply:
    command_id: int
    tokens: int = 0  # that were saved, restored or erased
    size_bytes: int = 0
    contents: SlotContents | None = None  # of a restored slot. None if nothing has that name
    error: str = ""

    @classmethod
    def without_store(cls, command: StoreCommand) -> Self:
        """Return the reply that needs no folder: a flush is done, and anything else has failed."""
        return cls(command.id, error="" if command.action == "flush" else "the worker has no folder for saved pages")


@dataclass(frozen=True, slots=True)
class StoreStatus:
    """What a worker's page store has done since the worker's start, and what it holds."""

    restored_tokens: int = 0
    read_bytes: int = 0
    written_bytes: int = 0
    failed_reads: int = 0  # of damaged or unreadable files
    failed_writes: int = 0  # in pages
    dropped_pages: int = 0  # evicted from the pool before their turn to be written

    has_folder: bool = False
    ram_bytes: int = 0
    disk_bytes: int = 0  # of the whole folder, as of this worker's last write
    write_error: str = ""  # the cause of the last failed write
