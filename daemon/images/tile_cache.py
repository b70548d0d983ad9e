"""Remembers the tiles of recent images, so that a chat which sends an image again has it decoded and resized once."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

from treadle.workers.protocol.fair_cache import FairCache

MAX_CACHE_BYTES = 128 << 20


class Tile(NamedTuple):
    """`ImageSpan` explains the fields."""

    digest: bytes
    pixels: bytes


# Takes an image's file, and the function that makes its tiles if they are not remembered.
TileSource = Callable[[bytes, Callable[[], list[Tile]]], list[Tile]]


class TileCache:
    """One model's tiles, by the digest of the file that they came from."""

    def __init__(self) -> None:
        self._cache = FairCache[tuple[str, bytes], list[Tile]](MAX_CACHE_BYTES)

    def source(self, tenant: str, cache_scope: str | None) -> TileSource:
        """A source that shares entries within one scope only, as `TokenCache` does. With none, it keeps nothing."""

        def tiles_of(data: bytes, make: Callable[[], list[Tile]]) -> list[Tile]:
            if cache_scope is None:
                return make()
            key = cache_scope, hashlib.sha256(data).digest()
            tiles = self._cache.get(tenant, key)
            if tiles is None:
                tiles = make()
                self._cache.put(tenant, key, tiles, sum(len(tile.pixels) for tile in tiles))
            return tiles

        return tiles_of
