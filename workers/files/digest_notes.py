"""Remembers the SHA-256 of a file for as long as the file is untouched, so that it is worked out only once.

A note is a small file, named after the path that it is about. Its first line is a stamp, which is any text that
changes when that file does. Its second is the digest, in hex.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from treadle.workers.files.private_files import make_private_folder, open_private

DIGEST_BYTES = 32


def recall_digest(notes_folder: Path, path: Path, stamp: str) -> str | None:
    """The digest that was noted for this path, if its note is whole and has this stamp."""
    with suppress(OSError, ValueError):
        noted_stamp, _, digest = _note_path(notes_folder, path).read_text().partition("\n")
        if noted_stamp == stamp and len(bytes.fromhex(digest)) == DIGEST_BYTES:
            return digest
    return None


def remember_digest(notes_folder: Path, path: Path, stamp: str, digest: str) -> None:
    """Write a private note, in a folder just under the cache's root. It only saves time, so a failure is ignored."""
    with suppress(OSError):
        make_private_folder(notes_folder.parent)
        make_private_folder(notes_folder)
        with open(_note_path(notes_folder, path), "w", opener=open_private) as note:
            note.write(f"{stamp}\n{digest}")


def _note_path(notes_folder: Path, path: Path) -> Path:
    return notes_folder / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
