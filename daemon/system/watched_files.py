"""Notices that files have changed. It polls through their paths, which sees a swapped symlink on any file system."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG

POLL_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class FileVersion:
    """What changes when a file is written or replaced."""

    path: Path
    device: int
    inode: int
    size_bytes: int
    modified_ns: int
    changed_ns: int


def read_versions(paths: Iterable[Path]) -> list[FileVersion]:
    """The versions of those paths that are plain files. A pipe is left out, since it can be read only once."""
    versions = []
    for path in paths:
        with suppress(OSError):
            stat = path.stat()
            if S_ISREG(stat.st_mode):
                versions.append(
                    FileVersion(path, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
                )
    return versions


class WatchedFiles:
    """Files that are reloaded when they change. `reload` returns False to be tried again at the next poll."""

    def __init__(self, list_paths: Callable[[], Iterable[Path]], reload: Callable[[], Awaitable[bool]]) -> None:
        self._list_paths = list_paths
        self._reload = reload
        self._seen_versions = read_versions(list_paths())
        self._loaded_versions: list[FileVersion] | None = self._seen_versions

    async def poll(self) -> None:
        """Poll once, and reload if the files have changed and then settled: half a line would be a shorter key."""
        versions = await asyncio.to_thread(lambda: read_versions(self._list_paths()))
        has_settled = versions == self._seen_versions
        self._seen_versions = versions
        if has_settled and versions != self._loaded_versions:
            was_read = await self._reload()
            self._loaded_versions = versions if was_read else None
