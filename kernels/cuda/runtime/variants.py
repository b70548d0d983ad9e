"""Which .cu file serves each operation, and the constants that it is compiled with."""

from treadle.kernels.cuda.layouts import TILE_QUERIES, WEIGHT_LAYOUTS, attention_block_queries, padded_head_dim
from treadle.kernels.cuda.runtime.sources import KernelVariant

ROW_KERNELS = KernelVariant("rows/rows.cu")
CONVOLUTION_KERNELS = KernelVariant("recurrent/convolve.cu")
UNPAGED_KERNELS = KernelVariant("attention/unpaged.cu")
EXPERT_KERNELS = KernelVariant("matmul/experts.cu")
LORA_KERNELS = KernelVariant("matmul/lora.cu")
LOGIT_KERNELS = KernelVariant("sampling/logits.cu")
CHAIN_KERNELS = KernelVariant("sampling/chains.cu")
LOGIT_EDIT_KERNELS = KernelVariant("sampling/edits.cu")


def matmul_variant(format: str) -> KernelVariant:
    """The kernels that pack, embed from and multiply by weights of one format."""
    layout = WEIGHT_LAYOUTS[format]
    constants = (
        ("FORMAT", format),
        ("LOW_BITS", layout.low_bits),
        ("HIGH_BITS", layout.high_bits),
        ("BLOCK_COLUMNS", layout.block_columns),
        ("BLOCK_BYTES", layout.block_bytes),
    )
    return KernelVariant("matmul/matmul.cu", constants)


def attention_variant(head_dim: int, key_type: str, value_type: str | None) -> KernelVariant:
    """The kernels that write, read and attend over one kind of KV cache. A latent cache has no `value_type`."""
    constants = (
        ("DIM", padded_head_dim(head_dim)),
        ("QUANTISED_KEYS", 0 if key_type == "f16" else 1),
        ("QUANTISED_VALUES", 0 if (value_type or key_type) == "f16" else 1),
        ("IS_LATENT", 0 if value_type else 1),
        ("MAX_TILES", attention_block_queries(head_dim) // TILE_QUERIES),
    )
    return KernelVariant("attention/attention.cu", constants)


def delta_net_variant(head_dim: int) -> KernelVariant:
    return KernelVariant("recurrent/delta_net.cu", (("DIM", head_dim),))
