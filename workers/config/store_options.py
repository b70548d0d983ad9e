"""Where a worker keeps KV pages beyond its pools."""

from dataclasses import dataclass

DEFAULT_DISK_BYTES = 32 << 30


@dataclass(frozen=True, slots=True)
class StoreOptions:
    """The tiers of the page store. Both are off by default."""

    folder: str = ""  # an absolute path on the worker's machine
    disk_bytes: int = DEFAULT_DISK_BYTES  # for the whole folder, whoever writes to it
    ram_bytes: int = 0  # for each worker on a GPU. Below 0 is as much as it can spare
