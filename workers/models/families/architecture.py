"""A row of the table in workers/models/architectures.py."""

from dataclasses import dataclass
from typing import Literal

from treadle.kernels.tensors import Gating

EVERY_LAYER = 0  # as a `sliding_window_period`: no layer has full attention


@dataclass(frozen=True, slots=True)
class Architecture:
    """How the models of one architecture differ from a plain llama, where their files do not say. 0 is off.

    Biases and experts are not here, since any architecture has them if its file does.
    """

    # "neox" pairs each value with the one half a head away, and "norm" with its neighbour.
    rope_style: Literal["norm", "neox"] = "neox"
    no_rope_period: int = 0  # the last layer of each period has no RoPE
    context_includes_rope_scale: bool = False  # its context_length already counts its RoPE scale
    has_qk_norms: bool = False
    has_post_norms: bool = False  # on what attention and the feed-forward block add to the residual
    gating: Gating = "silu"
    scales_embedding: bool = False  # by the square root of the hidden size
    # The model with this many layers (Gemma's 27B) scales attention by hidden_size / heads, and not by head_dim.
    hidden_size_scale_layers: int = 0

    # The last layer of each period has full attention. None ignores the file's window, unless it gives a pattern too.
    sliding_window_period: int | None = None
    sliding_window_rope_base: float = 0.0  # the layers with a window use this RoPE base, unscaled

    # Defaults, for a file that does not give these values.
    sliding_window_tokens: int = 0
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0
