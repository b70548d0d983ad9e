"""Text files, as people's editors save them."""

import codecs
from pathlib import Path

from treadle.workers.protocol.errors import InputError

MAX_BYTES = 64 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(path: str) -> str:
    """With every kind of line ending as a newline."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    if line := _damaged_line(data):
        raise InputError(f"{path} is UTF-8, but line {line} has bytes that are not: mend it")
    text = _decode(data)
    if text is None or "\0" in text:
        raise InputError(f"{path} is not text in any encoding that is recognised: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _damaged_line(data: bytes) -> int | None:
    """The first bad line of what is mostly UTF-8. Reading it all in another encoding would spoil every good line."""
    try:
        data.decode()
    except UnicodeDecodeError as error:
        good = data.decode(errors="ignore")
        if b"\0" not in data and len(good) - len(good.encode("ascii", "ignore")) >= len(data) - len(good.encode()):
            return len(data[: error.start + 1].splitlines())
    return None


def _decode(data: bytes) -> str | None:
    declared = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    try:
        if declared or b"\0" not in data:
            return data.decode(declared or "utf-8")
    except UnicodeDecodeError:
        if declared:
            return None
    from charset_normalizer import from_bytes

    # A few accents in Western text fit many code pages equally, and there Windows' own is by far the likeliest.
    if b"\0" not in data and sum(byte > 127 for byte in data[:65536]) < 0.1 * len(data[:65536]):
        return data.decode("cp1252", "replace")
    guess = from_bytes(data).best()
    return None if guess is None else str(guess)
