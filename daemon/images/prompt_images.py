"""Puts a prompt's images where their markers stand: first their tokens, by their headers alone, and then their pixels.

So a prompt that does not fit the context is refused before any image is decoded.
"""

import hashlib
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.images import MAX_IMAGES, AttachedImage
from treadle.daemon.images.decoding import ImageError, decode, read_size
from treadle.daemon.images.layouts import ImageLayout, TokenGrid, lay_out
from treadle.daemon.images.tile_cache import Tile, TileSource
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.preprocessing.token_cache import PartsEncoder
from treadle.daemon.system.thread_pools import checkpoint
from treadle.workers.protocol.images import ImageSpan

MAX_PIXEL_BYTES = 256 << 20  # of all of one call's images, once they are resized
LARGE_IMAGE_PIXELS = 1 << 24
_decoding_large = threading.Lock()


class _LaidOutImage(NamedTuple):
    number: int  # from 1, in the call's order
    data: bytes
    source_pixels: int
    layout: ImageLayout


class _PlacedTile(NamedTuple):
    marker: str
    number: int  # from 0, among its image's tiles
    grid: TokenGrid
    start: int


class PromptImages:
    """The images of one prompt. It raises `FieldError`, with `field` as the name, for any that cannot be used."""

    def __init__(self, field: str, images: Sequence[AttachedImage], model: ServedModel) -> None:
        field = images[0].field_name or field
        vision = model.spec.vision
        if vision is None:
            raise FieldError(
                field,
                "cannot hold an image, since this model takes only text: to see, it needs a projector, from --mmproj",
            )
        if len(images) > MAX_IMAGES:
            raise FieldError(field, f"may hold at most {MAX_IMAGES} images, not {len(images)}")
        self._field = field
        self._tokenizer = model.tokenizer
        self._token_bytes = 3 * vision.token_pixels**2
        self._images: dict[str, _LaidOutImage] = {}  # by marker
        for number, image in enumerate(images, 1):
            with self._naming(number):
                size = read_size(image.data)
                layout = lay_out(size, vision)
            self._images[image.marker] = _LaidOutImage(number, image.data, size.width * size.height, layout)
        self._markers = re.compile(f"({'|'.join(self._images)})")
        assert model.spec.image_rules
        self._placeholder = model.spec.image_rules.placeholder_token
        self._opening_markers: set[str] = set()
        self._placed: list[_PlacedTile] = []  # in the prompt that was last encoded

    def fit_spacing(self, content: str) -> str:
        """A message's content, spaced as the model's template would space its parts if it were given them apart.

        The space before a message is the template's own, so an image that must not have it is noted for later.
        """
        pieces = self._markers.split(content)  # Texts are at the even indices.
        if len(pieces) == 1:
            return content
        layout = self._images[pieces[1]].layout
        if layout.follows_colon and not pieces[0]:
            self._opening_markers.add(pieces[1])
        return "".join(piece.strip() for piece in pieces) if layout.trims_text else content

    def without_opening_spaces(self, text: str) -> str:
        """Some of the rendered prompt, without the spaces that `fit_spacing` has noted."""
        for marker in self._opening_markers:
            text = text.replace(f": {marker}", f":{marker}")
        return text

    def encode(self, encode_text: PartsEncoder, parts: Sequence[str]) -> list[int]:
        """With `encode_text` bound, it is a `PartsEncoder` that gives each marker its image's tokens."""
        tokens: list[int] = []
        self._placed = []
        pending = [""]  # the texts and control tokens since the last tile

        def encode_pending() -> None:
            bos_tokens = len(self._tokenizer.prefix_tokens) if self._placed else 0  # Only the first text has its BOS.
            tokens.extend(encode_text(pending)[bos_tokens:])
            pending[:] = [""]

        def add_image(marker: str) -> None:
            tile_number = 0
            for part in self._images[marker].layout.parts:
                if isinstance(part, str):
                    text, *others = self._tokenizer.control_pattern.split(part)
                    pending[-1] += text
                    pending.extend(others)
                else:
                    encode_pending()
                    self._placed.append(_PlacedTile(marker, tile_number, part, len(tokens)))
                    tokens.extend([self._placeholder] * (part.rows * part.columns))
                    tile_number += 1

        for index, part in enumerate(parts):
            if index % 2:
                pending += [part, ""]
                continue
            for piece_index, piece in enumerate(self._markers.split(self.without_opening_spaces(part))):
                if piece_index % 2:
                    add_image(piece)
                else:
                    pending[-1] += piece
        encode_pending()
        return tokens

    def spans(self, tiles_of: TileSource, tokens_before: int = 0) -> tuple[ImageSpan, ...]:
        """Decode the images, and return their spans in what `encode` last gave, with `tokens_before` in front of it."""
        if missing := self._images.keys() - {tile.marker for tile in self._placed}:
            raise FieldError(self._field, f"has image {self._images[min(missing)].number} where no prompt shows it")
        if self._token_bytes * sum(tile.grid.rows * tile.grid.columns for tile in self._placed) > MAX_PIXEL_BYTES:
            raise FieldError(self._field, f"has images that take more than {MAX_PIXEL_BYTES} bytes once resized")
        tiles = {}
        for marker, image in self._images.items():
            checkpoint()
            with self._naming(image.number):
                tiles[marker] = tiles_of(image.data, partial(_make_tiles, image))
        return tuple(
            ImageSpan(tokens_before + tile.start, *tile.grid, *tiles[tile.marker][tile.number]) for tile in self._placed
        )

    @contextmanager
    def _naming(self, number: int) -> Iterator[None]:
        try:
            yield
        except ImageError as error:
            raise FieldError(self._field, f"cannot be used, since image {number} {error}") from None


def _make_tiles(image: _LaidOutImage) -> list[Tile]:
    tiles = []
    with _turn_to_decode(image.source_pixels):
        for tile in image.layout.cut(decode(image.data)):
            pixels = tile.tobytes()
            digest = hashlib.sha256(repr(tile.size).encode())
            digest.update(pixels)
            tiles.append(Tile(digest.digest(), pixels))
    return tiles


@contextmanager
def _turn_to_decode(pixels: int) -> Iterator[None]:
    """Large images are decoded one at a time, since a small file can take half a gigabyte meanwhile."""
    if pixels <= LARGE_IMAGE_PIXELS:
        yield
        return
    while not _decoding_large.acquire(timeout=0.05):
        checkpoint()
    try:
        yield
    finally:
        _decoding_large.release()
