"""Reads the images in a request. Only data in the request itself is read: no address is ever fetched."""

import binascii
import secrets
from dataclasses import dataclass, field, replace
from typing import Annotated, Any
from urllib.parse import unquote

from pydantic import PlainValidator

MAX_IMAGES = 256  # in one call
MAX_IMAGE_BYTES = 32 << 20  # of one file
MEDIA_MARKER = "<__media__>"  # where an image goes in llama-server's plain prompts

_ADDRESS_COMPLAINT = (
    "names an image by its address, and Treadle fetches none: send the image itself in base64, "
    "such as in the URL data:image/png;base64,..."
)
_URL_SAFE_LETTERS = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True, slots=True)
class AttachedImage:
    """An image's file, as it was sent. Until the prompt is tokenised, its `marker` stands for it in the text.

    The marker is random, so that no text can pose as an image, and plain, so that no template changes it.
    """

    data: bytes = field(repr=False)
    marker: str = field(default_factory=lambda: f"image{secrets.token_hex(12)}")
    field_name: str = ""  # by which errors name it, if it is not in the prompt's own field


def read_image(value: Any) -> AttachedImage:
    """A `data:` URL, or bare base64. Its media type is passed over, since the bytes say what they are."""
    if not isinstance(value, str):
        raise ValueError("must give an image as a string: a data: URL, or base64")
    value = value.lstrip()
    opening = value[:256]
    if opening.lower().startswith("data:"):
        media_type, comma, _ = opening.partition(",")
        if not (comma and media_type.lower().endswith(";base64")):
            raise ValueError("has a data: URL that is not in base64")
        value = unquote(value[len(media_type) + 1 :])
    elif ":" in opening or "." in opening:
        raise ValueError(_ADDRESS_COMPLAINT)
    try:
        letters = value.encode("ascii").translate(_URL_SAFE_LETTERS, b" \r\n=")
        if len(letters) * 3 // 4 > MAX_IMAGE_BYTES:
            raise ValueError(f"has an image of more than {MAX_IMAGE_BYTES} bytes")
        return AttachedImage(binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True))
    except (binascii.Error, UnicodeError):
        raise ValueError("has an image that is not valid base64") from None


def read_images(value: Any) -> tuple[AttachedImage, ...]:
    if not isinstance(value, list) or len(value) > MAX_IMAGES:
        raise ValueError(f"must be a list of at most {MAX_IMAGES} images in base64")
    return tuple(map(read_image, value))


def read_image_part(part: Any) -> AttachedImage | None:
    """A part of a message in OpenAI's or Anthropic's forms, or None if it is of another type."""
    match part:
        case {"type": "image_url" | "input_image", "image_url": {"url": url} | str(url)}:
            return read_image(url)
        case {"type": "image", "source": {"type": "base64", "data": data}}:
            return read_image(data)
        case {"type": "image", "source": {"type": "url", "url": url}}:
            return read_image(url)
        case {"type": "image_url" | "input_image" | "image"}:
            raise ValueError("has an image part without its data: send the image itself in base64")
    return None


def _read_images_field(value: Any) -> tuple[AttachedImage, ...]:
    return tuple(replace(image, field_name="images") for image in read_images(value))


ImageList = Annotated[tuple[AttachedImage, ...], PlainValidator(_read_images_field)]
