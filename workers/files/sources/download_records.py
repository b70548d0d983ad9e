"""Records which files in the hub's cache Treadle downloaded. Other programs use that cache too, and theirs must stay.

A record is a file at downloads-v1/REPO/COMMIT/NAME in Treadle's own cache. It holds the download's size and time, so
that it does not speak for a copy that somebody else has put in its place.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from treadle.workers.files.private_files import open_private
from treadle.workers.files.sources.conversion_cache import cache_folder, make_cache_folder

_FOLDER = "downloads-v1"


class DownloadRecord(NamedTuple):
    """One file of one commit of a repository."""

    repo: str
    commit: str
    name: str

    @property
    def _path(self) -> Path:
        return cache_folder().joinpath(_FOLDER, *(quote(part, safe="") for part in self))

    def write(self, download: Path) -> None:
        """A failure is ignored: the model works all the same, and `treadle rm` leaves the file alone."""
        with suppress(OSError):
            make_cache_folder(self._path.parent)
            with open(self._path, "w", opener=open_private) as file:
                file.write(_stamp(download))

    def is_of(self, download: Path) -> bool:
        try:
            return self._path.read_text() == _stamp(download)
        except (OSError, ValueError):
            return False

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
        with suppress(OSError):
            self._path.parent.rmdir()
            self._path.parent.parent.rmdir()


def download_records() -> Iterator[DownloadRecord]:
    for path in sorted((cache_folder() / _FOLDER).glob("*/*/*")):
        yield DownloadRecord(*map(unquote, path.parts[-3:]))


def is_recorded(repo: str, download: Path) -> bool:
    """Whether Treadle downloaded this content, for any commit."""
    return any(record.repo == repo and record.is_of(download) for record in download_records())


def _stamp(download: Path) -> str:
    status = download.stat()
    return f"{status.st_size} {status.st_mtime_ns}"
