"""Reads text files, as people's editors save them."""

from pathlib import Path

from charset_normalizer import from_bytes

from treadle.workers.protocol.errors import InputError

MAX_BYTES = 64 << 20
# Unicode, and Windows' Western and Cyrillic code pages. With more encodings, a few accents would fit a wrong one.
ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "cp1251"]
# charset_normalizer's limit on how garbled a decoded text may look, from 0 to 1. At the library's default, a password
# can pass as UTF-16, and a short template as cp1252.
MAX_CHAOS = 0.05


def read_text(path: str) -> str:
    """A file's text, in any of ENCODINGS, with every kind of line ending as a newline. Raises InputError."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    # Without `preemptive_behaviour`, a text that merely mentions a charset is not taken to be in it.
    decoded = from_bytes(data, cp_isolation=ENCODINGS, threshold=MAX_CHAOS, preemptive_behaviour=False).best()
    if decoded is None:
        raise InputError(f"{path} is not text in any encoding that is recognised: save it as UTF-8")
    return str(decoded).replace("\r\n", "\n").replace("\r", "\n")
