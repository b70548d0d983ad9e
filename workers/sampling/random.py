"""Random numbers that depend only on the seed and on where they are used, so no generator's state has to be moved."""

from hashlib import blake2b
from struct import pack


def uniform(seed: int, choice: int, token_index: int, stream: int) -> float:
    """A number in [0, 1) that float32 holds exactly, hashed from the arguments.

    `choice` is which of a prompt's n answers this is. `stream` tells apart the numbers that one token needs.
    """
    digest = blake2b(pack("<4Q", seed, choice, token_index, stream), digest_size=3).digest()
    return int.from_bytes(digest, "little") / (1 << 24)
