"""A prompt's images as a worker gets them: already decoded, resized and cut into tiles."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """A run of a prompt's tokens that stands for one image, or for one tile of it, which is encoded by itself.

    The tokens are placeholders, and go through the image row by row. Their embeddings come from the vision tower.
    """

    start: int  # the position of its first token
    rows: int  # of tokens
    columns: int
    digest: bytes  # of its size and its pixels. The prefix cache's keys include it
    pixels: bytes = field(repr=False)  # [height, width, 3] red, green and blue, from 0 to 255

    @property
    def token_count(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        """The position after its last token."""
        return self.start + self.token_count


def images_key(spans: Sequence[ImageSpan], start: int, end: int) -> bytes:
    """Identify the spans that start from position `start` up to `end`. All of one size have the same tokens."""
    return b"".join(span.start.to_bytes(4) + span.digest for span in spans if start <= span.start < end)
