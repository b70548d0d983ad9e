"""The flags about images, as a worker is told them."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class VisionOptions:
    """Which projector file a model sees through, and how many tokens an image may take. 0 is the family's default."""

    path: str = ""
    min_tokens: int = 0
    max_tokens: int = 0
    is_optional: bool = False  # No flag named the file, so the model serves text without it if it has no room.
