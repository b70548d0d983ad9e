"""The table of vision families: how each differs from a plain SigLIP tower, where its files do not say."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class VisionFamily:
    """One row of `VISION_FAMILIES`. daemon/images/layouts.py says how each resizes an image and marks it up."""

    architectures: tuple[str, ...]  # of the language models that it goes with
    marker_token: str  # one that their vocabularies must have
    placeholder_token: str  # stands in a prompt for each of an image's tokens. Its own embedding is never used
    merge_size: int  # a token stands for a square of this many patches a side, unless the file says otherwise
    merging: Literal["join", "mean"]  # how those patches become one row
    # A learned embedding for each patch of a fixed square, such a square resized, or one for each row and column.
    positions: Literal["fixed", "resized", "by_axis"] = "fixed"
    # 2-D RoPE. "shared" rotates a head as a whole, by row and then by column. "halves" rotates each half by itself.
    rope: Literal["none", "shared", "halves"] = "none"
    rope_base: float = 0.0
    # RMS norms, also of heads and of what each block adds, and none at the end. Pixels go from -1 to 1, and merged rows
    # are scaled by the root of their width.
    has_gemma4_layout: bool = False
    default_tokens: tuple[int, int] | None = None  # the least and most for an image, if its size is not fixed
    # The language model's layers in which an image's tokens see each other, and not only the earlier ones.
    bidirectional_layers: Literal["none", "windowed", "all"] = "none"
    causal_hidden_sizes: tuple[int, ...] = ()  # The models of these widths have no such layers after all.
    uses_mrope: bool = False  # In the language model, an image's tokens have a row and a column.


# By the name in a file's `clip.projector_type`.
VISION_FAMILIES = {
    "idefics3": VisionFamily(("llama",), "<fake_token_around_image>", "<image>", merge_size=4, merging="join"),
    "gemma3": VisionFamily(
        ("gemma3",), "<start_of_image>", "<image_soft_token>", merge_size=4, merging="mean", bidirectional_layers="all"
    ),
    "gemma4v": VisionFamily(
        ("gemma4",),
        "<|image>",
        "<|image|>",
        merge_size=3,
        merging="mean",
        positions="by_axis",
        rope="halves",
        rope_base=100.0,
        has_gemma4_layout=True,
        default_tokens=(1, 280),
        bidirectional_layers="windowed",
        causal_hidden_sizes=(1536, 2560),
    ),
    "qwen3vl_merger": VisionFamily(
        ("qwen3vl", "qwen35", "qwen35moe"),
        "<|vision_start|>",
        "<|image_pad|>",
        merge_size=2,
        merging="join",
        positions="resized",
        rope="shared",
        rope_base=10_000.0,
        default_tokens=(64, 2048),
        uses_mrope=True,
    ),
}
