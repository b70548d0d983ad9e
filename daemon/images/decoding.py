"""Reads an image file as people send them, into upright RGB. Its size is checked from its header, before any pixel."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from treadle.workers.protocol.errors import InputError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MAX_IMAGE_PIXELS = 1 << 26  # A phone's 48-megapixel photo has 48,771,072.
MAX_SIDE_PIXELS = 1 << 16

_TOO_LARGE = f"may have at most {MAX_IMAGE_PIXELS:,} pixels, and {MAX_SIDE_PIXELS:,} on a side"
# What makes an image upright, by its EXIF orientation. From 5 on, its sides change places.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIRST_SIDEWAYS_ORIENTATION = 5


class ImageError(InputError):
    """Says what is wrong with an image, in words that follow its name."""


class PixelSize(NamedTuple):
    width: int
    height: int


def read_size(data: bytes) -> PixelSize:
    """The size that `decode` will give. Raises `ImageError`."""
    with _opened(data) as image:
        is_sideways = _orientation(image) >= _FIRST_SIDEWAYS_ORIENTATION
        return PixelSize(image.height, image.width) if is_sideways else PixelSize(image.width, image.height)


def decode(data: bytes) -> Image.Image:
    """The image in RGB, over white if it is transparent. Of an animation, the first frame. Raises `ImageError`."""
    with _opened(data) as image:
        turn = _TURNS.get(_orientation(image))
        image.load()
        rgb = _in_rgb(image)
        return rgb if turn is None else rgb.transpose(turn)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """A decoder's own message is never passed on, since it may show the server's memory."""
    warnings.filterwarnings("ignore", module=r"PIL\.")  # of a user's odd file, which is no news for the log
    try:
        image = Image.open(BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_IMAGE_PIXELS or max(image.size) > MAX_SIDE_PIXELS:
            raise ImageError(f"is {image.width} by {image.height}, but {_TOO_LARGE}")
        yield image
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise ImageError("is not a PNG, JPEG, WebP or GIF file, or is damaged") from None
    except MemoryError:
        raise ImageError("is too large for the memory that is free") from None
    except Exception:  # Pillow raises many types for a damaged file.
        raise ImageError("is damaged or cut short") from None


def _orientation(image: Image.Image) -> int:
    """The orientation in the header. A PNG's own `getexif` would decode all its pixels, to look behind them."""
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # Damaged EXIF does not harm the pixels.
        return 1
    return int(orientation) if orientation in _TURNS else 1


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # `convert` would cut these greys off at 255.
        greys = np.asarray(image)
        is_clear = greys == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, np.uint8(255), (greys // 257).astype(np.uint8)))
    if image.has_transparency_data:
        with_alpha = image if image.mode == "RGBA" else image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(with_alpha, mask=with_alpha)
        return white
    return image if image.mode == "RGB" else image.convert("RGB")
