"""Image files as people send them."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.vision import file_of, noise
from treadle.daemon.images.decoding import ImageError, decode, read_size

RED = Image.new("RGB", (6, 4), (255, 0, 0))


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        *((file_of(RED, format), (255, 0, 0)) for format in ("PNG", "JPEG", "WEBP", "GIF")),
        (file_of(RED, "GIF", save_all=True, append_images=[Image.new("RGB", (6, 4), "blue")]), (255, 0, 0)),
        (file_of(Image.new("CMYK", (6, 4), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (file_of(Image.new("RGBA", (6, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (file_of(Image.new("LA", (6, 4), (0, 128))), (127, 127, 127)),
        (file_of(Image.new("P", (6, 4), 0), transparency=0), (255, 255, 255)),
        (file_of(Image.new("L", (6, 4), 90)), (90, 90, 90)),
        (file_of(Image.new("1", (6, 4), 1)), (255, 255, 255)),
        (file_of(Image.new("I;16", (6, 4), 90 * 257)), (90, 90, 90)),
    ],
    ids=range(12),
)
def test_every_format_and_mode_gives_the_colour_that_a_viewer_shows(data, colour):
    assert read_size(data) == (6, 4)
    np.testing.assert_allclose(np.array(decode(data), int), np.full((4, 6, 3), colour), atol=3)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_photo_is_turned_upright(format, orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / "photo"
    path.write_bytes(file_of(noise(12, 8), format, exif=exif))
    with Image.open(path) as photo:
        upright = ImageOps.exif_transpose(photo)
    assert read_size(path.read_bytes()) == upright.size
    assert decode(path.read_bytes()).tobytes() == upright.tobytes()


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + file_of(RED)[24:29]
    return file_of(RED)[:12] + header + struct.pack(">I", zlib.crc32(header)) + file_of(RED)[33:]


@pytest.mark.parametrize("size", [(8193, 8192), (12_000, 12_000), (60_000, 60_000), (70_000, 1)])
def test_a_size_beyond_the_limits_is_refused_from_the_header(size):
    assert read_size(png_claiming(8064, 6048)) == (8064, 6048)
    with pytest.raises(ImageError, match="at most 67,108,864 pixels"):
        read_size(png_claiming(*size))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_damaged_file_is_refused_or_has_the_size_in_its_header(format):
    rng = random.Random(0)
    whole = file_of(noise(20, 12), format)
    with pytest.raises(ImageError, match="damaged"):
        decode(whole[: len(whole) // 2])
    for _ in range(100):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            image = decode(bytes(data))
        except ImageError:
            continue
        assert (image.mode, image.size) == ("RGB", read_size(bytes(data)))


def test_another_format_is_refused():
    with pytest.raises(ImageError, match="not a PNG, JPEG, WebP or GIF"):
        read_size(file_of(RED, "TIFF"))


def test_a_16_bit_greys_transparent_value_is_white():
    Image.fromarray(np.array([[1000, 2570]], np.uint16)).save(file := io.BytesIO(), "PNG", transparency=1000)
    assert np.asarray(decode(file.getvalue())).tolist() == [[[255] * 3, [10] * 3]]
