"""Copies the header of a file on the Hugging Face hub, and none of the weights that follow it."""

from collections.abc import Callable
from pathlib import Path

from huggingface_hub import get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from treadle.workers.files.sources.hub import RepoRevision, describe_error
from treadle.workers.protocol.errors import ModelError

_FIRST_READ_BYTES = 64 << 10  # Each later read doubles what has been read.
_TIMEOUT_SECONDS = 30
_PARTIAL_CONTENT = 206


def copy_header(revision: RepoRevision, name: str, target: Path, holds_header: Callable[[bytes], bool]) -> None:
    """Make `target` a sparse file with the size and the header of the revision's file, or a link to a cached copy.

    `holds_header` says whether the first bytes of a file are enough to parse its header, or to refuse it.
    """
    if cached := revision.cached_path(name):
        target.symlink_to(cached)
        return
    url = hf_hub_url(revision.repo, name, revision=revision.commit)
    try:
        start, file_bytes = _read_start(url, holds_header)
    except Exception as error:  # the library passes on the errors of whichever HTTP client it uses
        raise ModelError(f"{name} cannot be read from {revision.repo}: {describe_error(error)}") from None
    with target.open("wb") as stream:
        stream.write(start)
        stream.truncate(file_bytes)


def _read_start(url: str, holds_header: Callable[[bytes], bool]) -> tuple[bytes, int]:
    """Return enough of a file's first bytes to hold its header, and the size of the whole file."""
    start, file_bytes = _read_range(url, 0, _FIRST_READ_BYTES)
    while len(start) < file_bytes and not holds_header(start):
        more, _ = _read_range(url, len(start), 2 * len(start))
        if not more:
            raise ConnectionError("the answer ended early")
        start += more
    return start, file_bytes


def _read_range(url: str, first: int, stop: int) -> tuple[bytes, int]:
    """Return the bytes from `first` to `stop` or to the file's end, and the size of the whole file."""
    headers = build_hf_headers() | {"Range": f"bytes={first}-{stop - 1}", "Accept-Encoding": "identity"}
    with get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True) as answer:
        hf_raise_for_status(answer)
        if answer.status_code == _PARTIAL_CONTENT:
            offset = first
            file_bytes = int(answer.headers["Content-Range"].rpartition("/")[2])
        else:  # A mirror that takes no ranges sends the whole file, and is hung up on.
            offset = 0
            file_bytes = int(answer.headers["Content-Length"])
        received = bytearray()
        for chunk in answer.iter_bytes():
            received += chunk
            if offset + len(received) >= stop:
                break
    return bytes(received[first - offset : stop - offset]), file_bytes
