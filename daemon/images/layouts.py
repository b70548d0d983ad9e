"""How each family of models wants an image: its size, its tiles, and the markup around their tokens.

These follow transformers' processors, so that a prompt has the same tokens as there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, floor, sqrt
from typing import NamedTuple

from PIL import Image

from treadle.daemon.images.decoding import PixelSize
from treadle.workers.models.vision.spec import VisionSpec


class TokenGrid(NamedTuple):
    """The tokens of one tile."""

    rows: int
    columns: int


@dataclass(frozen=True, slots=True)
class ImageLayout:
    """What an image of some size becomes."""

    parts: list[str | TokenGrid]  # markup and tiles, in the prompt's order
    cut: Callable[[Image.Image], list[Image.Image]]  # gives the tiles, in that order
    trims_text: bool = False  # The family's template drops the white space beside an image.
    follows_colon: bool = False  # Its template puts no space between a role's colon and an image.


def lay_out(size: PixelSize, vision: VisionSpec) -> ImageLayout:
    return _LAYOUTS[vision.projector_type](size, vision)


def _idefics3(size: PixelSize, vision: VisionSpec) -> ImageLayout:
    """Square tiles, row by row, and then the whole image squeezed into one more. A token limit lowers their number."""
    side = vision.square_pixels
    grid = TokenGrid(side // vision.token_pixels, side // vision.token_pixels)
    longest_pixels = vision.longest_pixels
    while True:
        scaled = _with_longer_side(size, longest_pixels)
        columns, rows = _tile_counts(scaled, side)
        is_split = rows * columns > 1
        if not (is_split and 0 < vision.max_tokens < (rows * columns + 1) * vision.max_span_tokens):
            break
        longest_pixels = (max(rows, columns) - 1) * side

    def cut(image: Image.Image) -> list[Image.Image]:
        lanczos = Image.Resampling.LANCZOS
        whole = image.resize(scaled, lanczos).resize((columns * side, rows * side), lanczos)
        corners = [(x, y) for y in range(0, whole.height, side) for x in range(0, whole.width, side) if is_split]
        return [*(whole.crop((x, y, x + side, y + side)) for x, y in corners), whole.resize((side, side), lanczos)]

    fence = "<fake_token_around_image>"
    parts: list[str | TokenGrid] = []
    if is_split:
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                parts += [f"{fence}<row_{row}_col_{column}>", grid]
            parts.append("\n")
        parts.append("\n")
    return ImageLayout([*parts, f"{fence}<global-img>", grid, fence], cut, follows_colon=True)


def _with_longer_side(size: PixelSize, pixels: int) -> PixelSize:
    """The other side is rounded up to an even number."""
    aspect = size.width / size.height
    shorter = int(pixels / aspect if aspect >= 1 else pixels * aspect)
    shorter = max(1, shorter + shorter % 2)
    return PixelSize(pixels, shorter) if aspect >= 1 else PixelSize(shorter, pixels)


def _tile_counts(size: PixelSize, side: int) -> tuple[int, int]:
    """Columns and rows. The longer side grows to whole tiles, the shorter in proportion and then to whole tiles too."""
    aspect = size.width / size.height
    along = ceil(max(size) / side)
    across = max(1, ceil(int(along * side / aspect if aspect >= 1 else along * side * aspect) / side))
    return (along, across) if aspect >= 1 else (across, along)


def _gemma3(size: PixelSize, vision: VisionSpec) -> ImageLayout:
    """One square, whatever the image's shape."""
    side_tokens = vision.square_pixels // vision.token_pixels
    grid = TokenGrid(side_tokens, side_tokens)
    cut = _resizer(grid, vision, Image.Resampling.BILINEAR)
    return ImageLayout(["\n\n<start_of_image>", grid, "<end_of_image>\n\n"], cut, trims_text=True)


def _gemma4(size: PixelSize, vision: VisionSpec) -> ImageLayout:
    """The largest grid of the image's shape that the token limit allows."""
    factor = sqrt(vision.max_tokens * vision.token_pixels**2 / (size.width * size.height))
    rows, columns = (floor(factor * pixels / vision.token_pixels) for pixels in (size.height, size.width))
    grid = _within(rows or 1, columns or 1, vision.max_tokens)
    return ImageLayout(
        ["<|image>", grid, "<image|>"], _resizer(grid, vision, Image.Resampling.BICUBIC), trims_text=True
    )


def _qwen3(size: PixelSize, vision: VisionSpec) -> ImageLayout:
    """The grid that is nearest to the image's own size, unless that has too many tokens or too few."""
    token_pixels = vision.token_pixels
    sides = size.height, size.width
    area = size.width * size.height
    rows, columns = (round(pixels / token_pixels) for pixels in sides)
    if rows * columns > vision.max_tokens:
        shrinking = sqrt(area / (vision.max_tokens * token_pixels**2))
        rows, columns = (max(1, floor(pixels / shrinking / token_pixels)) for pixels in sides)
    elif rows * columns < vision.min_tokens:
        growth = sqrt(vision.min_tokens * token_pixels**2 / area)
        rows, columns = (ceil(pixels * growth / token_pixels) for pixels in sides)
    grid = _within(rows, columns, vision.max_tokens)
    return ImageLayout(["<|vision_start|>", grid, "<|vision_end|>"], _resizer(grid, vision, Image.Resampling.BICUBIC))


def _within(rows: int, columns: int, max_tokens: int) -> TokenGrid:
    """Squeeze the longer side of a grid that rounding has left too large, as with a very narrow image."""
    shorter = min(rows, columns, max_tokens)
    longer = min(max(rows, columns), max_tokens // shorter)
    return TokenGrid(longer, shorter) if rows > columns else TokenGrid(shorter, longer)


def _resizer(
    grid: TokenGrid, vision: VisionSpec, resampling: Image.Resampling
) -> Callable[[Image.Image], list[Image.Image]]:
    size = grid.columns * vision.token_pixels, grid.rows * vision.token_pixels
    return lambda image: [image.resize(size, resampling)]


# By the keys of `VISION_FAMILIES`.
_LAYOUTS = {"idefics3": _idefics3, "gemma3": _gemma3, "gemma4v": _gemma4, "qwen3vl_merger": _qwen3}
