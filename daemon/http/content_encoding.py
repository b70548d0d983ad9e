"""Inflates a compressed body, and never past the limit on a body's size."""

import zlib

from treadle.workers.protocol.errors import InputError

ENCODINGS = ("gzip", "x-gzip", "deflate")

_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS  # as zlib's `wbits`: either header
_NO_HEADER = -zlib.MAX_WBITS


def inflate(compressed: bytes, encoding: str, max_bytes: int) -> bytes:
    """The body, or its first `max_bytes` + 1 bytes if it is larger. It releases the GIL."""
    # Some clients send "deflate" without zlib's header, whose first byte ends in the number 8.
    has_header = encoding != "deflate" or (compressed[:1] != b"" and compressed[0] & 0xF == 8)
    inflater = zlib.decompressobj(_ZLIB_OR_GZIP if has_header else _NO_HEADER)
    try:
        body = inflater.decompress(compressed, max_bytes + 1)
    except zlib.error:
        raise InputError("the body does not match its Content-Encoding") from None
    if len(body) <= max_bytes and (not inflater.eof or inflater.unused_data):
        raise InputError("the compressed body is cut short, or has more after its end")
    return body
