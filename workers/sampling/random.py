"""Random numbers that depend on nothing but where they are used, so that no generator's state has to travel."""

from hashlib import blake2b
from struct import pack


def uniform(seed: int, choice: int, token_index: int, stage: int = 0) -> float:
    """A number in [0, 1) that float32 holds exactly."""
    digest = blake2b(pack("<4Q", seed, choice, token_index, stage), digest_size=3).digest()
    return int.from_bytes(digest, "little") / (1 << 24)
