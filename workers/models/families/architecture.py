"""A row of the table in workers/models/architectures.py."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from treadle.kernels.tensors import Gating
from treadle.workers.models.blocks.block import Block

if TYPE_CHECKING:  # It holds an `Architecture`.
    from treadle.workers.models.families.reader import ModelReader

EVERY_LAYER = 0  # as a `sliding_window_period`: no layer has full attention


@dataclass(frozen=True, slots=True)
class Architecture:
    """How the models of one architecture differ from a plain llama, where their files do not say. 0 is off.

    Biases, experts and shared experts are not here, since any architecture has them if its file does.
    """

    read_layer: Callable[["ModelReader"], list[Block]] | None = None  # None is `standard.read_layer`
    read_mtp_layer: Callable[["ModelReader"], list[Block]] | None = None  # None if it can have no MTP head
    ffn_norm_name: str = "ffn_norm"
    output_norm_name: str = "output_norm"
    ranks_by_yes_and_no: bool = False  # It can rerank, by its logits for "yes" and "no".

    # An encoder's layers are those of bert.py. Without RoPE, it has a learned embedding for each position.
    is_encoder: bool = False
    has_rope: bool = True
    has_gated_feed_forward: bool = True

    # "neox" pairs each value with the one half a head away, and "norm" with its neighbour.
    rope_style: Literal["norm", "neox"] = "neox"
    no_rope_period: int = 0  # the last layer of each period has no RoPE
    context_includes_rope_scale: bool = False  # its context_length already counts its RoPE scale
    has_query_temperature: bool = False  # Q grows with the position, and `yarn_log_multiplier` lowers YaRN's gain
    has_qk_norms: bool | None = False  # None leaves it to the file
    has_attention_gate: bool = False  # Q's matrix also has, for each head, the rows of a gate on attention's result
    has_attention_sinks: bool = False
    tiles_key_heads: bool = False  # in a delta net, as `DeltaNetWeights` says
    has_post_norms: bool = False  # on what attention and the feed-forward block add to the residual
    gating: Gating = "silu"
    scales_embedding: bool = False  # by the square root of the hidden size
    has_scale_keys: bool = False  # `embedding_scale`, `residual_scale` and `logit_scale`
    # The model with this many layers (Gemma's 27B) scales attention by hidden_size / heads, and not by head_dim.
    hidden_size_scale_layers: int = 0

    # The last layer of each period has full attention. None ignores the file's window, unless it gives a pattern too.
    sliding_window_period: int | None = None
    sliding_window_rope_base: float = 0.0  # the layers with a window use this RoPE base, unscaled

    # Defaults, for a file that does not give these values.
    sliding_window_tokens: int = 0
    renormalises_experts: bool = True
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0
