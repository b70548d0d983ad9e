"""The flags that keep KV pages beyond a worker's pool: on disk, and in host memory."""

import os
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Annotated

from treadle.daemon.settings.declaration import FlagInfo
from treadle.daemon.settings.errors import InvalidSettingError, print_note
from treadle.daemon.settings.flags.memory import parse_bytes

if TYPE_CHECKING:
    from treadle.daemon.settings.serve import ServeSettings

MIN_DISK_BYTES = 1 << 16

_flag = partial(FlagInfo, panel="Saved KV cache")


@dataclass(frozen=True)
class PageStoreFlags:
    """The tiers of the page store, and their sizes."""

    kv_cache_dir: Annotated[
        str | None,
        _flag(
            "--kv-cache-dir --slot-save-path", metavar="PATH", help="Save the KV cache in this folder, and reuse it."
        ),
    ] = None
    kv_cache_size: Annotated[
        str | None, _flag(metavar="SIZE", help="The most that the folder may hold.", show_default="32GiB")
    ] = None
    cache_ram: Annotated[
        str,
        _flag(
            "-cram --cache-ram", metavar="MIB", help="RAM for the pages that each GPU worker evicts. -1 is automatic."
        ),
    ] = "0"

    def apply(self, settings: "ServeSettings") -> "ServeSettings":
        store = replace(settings.store, ram_bytes=self._ram_bytes())
        if self.kv_cache_dir:
            folder = os.path.abspath(os.path.expanduser(self.kv_cache_dir))  # noqa: PTH100, PTH111
            store = replace(store, folder=folder)
        if self.kv_cache_size is not None:
            store = replace(store, disk_bytes=parse_bytes(self.kv_cache_size, "--kv-cache-size"))
            if store.disk_bytes < MIN_DISK_BYTES:
                raise InvalidSettingError(
                    "it is too small: to save nothing, leave out --kv-cache-dir", "--kv-cache-size"
                )
            if not store.folder:
                print_note("--kv-cache-size has no effect without --kv-cache-dir.")
        return replace(settings, store=store)

    def _ram_bytes(self) -> int:
        """As on llama-server, a bare number counts MiB."""
        if re.fullmatch(r"[-+]?[0-9]{1,18}", self.cache_ram.strip()):
            return int(self.cache_ram) << 20
        return parse_bytes(self.cache_ram, "--cache-ram")
