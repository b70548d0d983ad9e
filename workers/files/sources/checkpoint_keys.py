"""The two keys by which the conversion cache knows a checkpoint: a quick one, and one that depends on no path."""

import hashlib
import re
from pathlib import Path

from treadle.workers.files.convert.checkpoint import SETTINGS_FILES, SETTINGS_PATTERNS, weight_file_names
from treadle.workers.files.digest_notes import recall_digest, remember_digest
from treadle.workers.files.progress import ProgressCallback

BLOCK_BYTES = 8 << 20
LARGE_FILE_BYTES = 32 << 20  # A smaller file is hashed too quickly to report progress or to store its digest.


def location_key(folder: Path) -> str:
    """A key that changes when any of the checkpoint's files does, judged by their paths, sizes and times."""
    digest = hashlib.sha256()
    for name in _file_names(folder):
        path = (folder / name).resolve()  # the hub's revisions link to the files that they share
        status = path.stat()
        digest.update(repr((name, str(path), status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:16]


def content_key(folder: Path, notes_folder: Path, progress: ProgressCallback) -> str:
    """A key that all copies of the checkpoint share. Weights that are not in the hub's cache are read for it.

    Sizes and times would not do: two fine-tunes have the same sizes, and an image's build may give them one time.
    """
    digests = [(name, _file_digest(folder / name, notes_folder, progress)) for name in _file_names(folder)]
    return hashlib.sha256(repr(digests).encode()).hexdigest()


def _file_names(folder: Path) -> list[str]:
    """The files that a conversion reads."""
    nested = sorted(str(path.relative_to(folder)) for pattern in SETTINGS_PATTERNS for path in folder.glob(pattern))
    return [name for name in (*SETTINGS_FILES, *nested, *weight_file_names(folder)) if (folder / name).exists()]


def _file_digest(path: Path, notes_folder: Path, progress: ProgressCallback) -> str:
    """A file's SHA-256, in hex."""
    status = path.stat()
    if status.st_size < LARGE_FILE_BYTES:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    if path.is_symlink():
        blob = path.readlink()  # The hub's cache names a large file by its SHA-256.
        if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
            return blob.name

    stamp = repr((status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns))
    if remembered := recall_digest(notes_folder, path, stamp):
        return remembered
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
            progress(f"Reading {path.name}", file.tell(), status.st_size)
    remember_digest(notes_folder, path, stamp, digest.hexdigest())
    return digest.hexdigest()
