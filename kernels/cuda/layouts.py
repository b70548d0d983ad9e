"""The sizes of weights, KV pages and scratch space in a GPU's memory. Needs no GPU.

The memory planner counts with these functions, and the backend allocates by them, so a plan is exact.
formats/layout.cuh and attention/cache.cuh describe the layouts themselves.
"""

from collections.abc import Sequence
from typing import NamedTuple

from treadle.kernels.batch import PAGE_TOKENS, ForwardBatch
from treadle.kernels.codebooks import CODEBOOK_FORMATS, codebook
from treadle.kernels.tensors import KV_CACHE_TYPES

ALIGNMENT_BYTES = 256  # of every array
STAGING_BYTES = 16 << 20  # of the buffer through which weights and the sampler's arrays pass
WORD_BYTES = 4  # of a float32 or an int32

# Matmul, as in formats/layout.cuh.
STRIP_ROWS = 16  # the rows of weights that a tensor core takes at once
PANEL_COLUMNS = 256  # a strip is stored, and multiplied, this many columns at a time
TILE_ROWS = 8  # the rows of activations that a tensor core takes at once
# The size of `Inputs`: fragments, scales and sums.
_FLOAT_INPUTS_BYTES = 4096 + 32 + 128
_QUANTISED_INPUTS_BYTES = 2048 + 256 + 128
_EXPERT_RUN_INTS = 3  # the size of `ExpertRun`

# Attention, as in attention/attention.cu.
SPLIT_TOKENS = 128
TILE_QUERIES = 16
TASK_INTS = 4  # the size of `Task`
MAX_SPLIT_TASKS = 512  # enough warps to fill any GPU; it bounds the memory for their results
HEAD_DIMS = (32, 64, 96, 128, 256)  # a head is padded to the next of these


class WeightLayout(NamedTuple):
    """How one format of weights is stored: two planes of bits, and the rest of each block's bytes as its scales."""

    low_bits: int  # for each weight, in the first plane
    high_bits: int  # for each weight, in the second plane
    block_columns: int  # of a block in a GGUF file
    block_bytes: int

    @property
    def is_float(self) -> bool:
        return self.block_columns == 1


WEIGHT_LAYOUTS = {
    "F32": WeightLayout(16, 16, 1, 4),
    "F16": WeightLayout(16, 0, 1, 2),
    "BF16": WeightLayout(16, 0, 1, 2),
    "Q8_0": WeightLayout(8, 0, 32, 34),
    "Q4_0": WeightLayout(4, 0, 32, 18),
    "Q4_1": WeightLayout(4, 0, 32, 20),
    "Q5_0": WeightLayout(4, 1, 32, 22),
    "Q5_1": WeightLayout(4, 1, 32, 24),
    "IQ4_NL": WeightLayout(4, 0, 32, 18),
    "MXFP4": WeightLayout(4, 0, 32, 17),
    "Q2_K": WeightLayout(2, 0, 256, 84),
    "Q3_K": WeightLayout(2, 1, 256, 110),
    "Q4_K": WeightLayout(4, 0, 256, 144),
    "Q5_K": WeightLayout(4, 1, 256, 176),
    "Q6_K": WeightLayout(4, 2, 256, 210),
    "IQ4_XS": WeightLayout(4, 0, 256, 136),
    "IQ1_S": WeightLayout(1, 0, 256, 50),
    "IQ1_M": WeightLayout(1, 0, 256, 56),
    "IQ2_XXS": WeightLayout(1, 0, 256, 66),
    "IQ2_XS": WeightLayout(1, 0, 256, 74),
    "IQ2_S": WeightLayout(1, 0, 256, 82),
    "IQ3_XXS": WeightLayout(2, 0, 256, 98),
    "IQ3_S": WeightLayout(2, 0, 256, 110),
    "TQ1_0": WeightLayout(1, 0, 256, 54),
    "TQ2_0": WeightLayout(2, 0, 256, 66),
}


def divide_up(count: int, size: int) -> int:
    """Divide, rounding up."""
    return -(-count // size)


def aligned(size_bytes: int) -> int:
    """Round a size up to what an array of that size takes in the arena."""
    return divide_up(size_bytes, ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def matrix_bytes(format: str, rows: int, columns: int) -> int:
    """The size of a packed matrix, which is padded to whole strips and panels."""
    layout = WEIGHT_LAYOUTS[format]
    panel_row_bytes = PANEL_COLUMNS // layout.block_columns * layout.block_bytes
    if layout.is_float:
        panel_row_bytes += WORD_BYTES  # for the row's scale
    padded_rows = divide_up(rows, STRIP_ROWS) * STRIP_ROWS
    return padded_rows * divide_up(columns, PANEL_COLUMNS) * panel_row_bytes


def codebook_bytes(format: str) -> int:
    """The size of the format's codebook, or 0. A backend holds one copy for all its matrices of that format."""
    return codebook(format).nbytes if format in CODEBOOK_FORMATS else 0


def matmul_scratch_bytes(format: str, rows: int, columns: int) -> int:
    """The scratch space of a matmul: its activations [rows, columns], prepared for weights of `format`."""
    tile_bytes = _FLOAT_INPUTS_BYTES if WEIGHT_LAYOUTS[format].is_float else _QUANTISED_INPUTS_BYTES
    return divide_up(rows, TILE_ROWS) * divide_up(columns, PANEL_COLUMNS) * tile_bytes


def max_expert_runs(assignments: int, experts: int, run_rows: int) -> int:
    """The most runs that any routing can need. A run is up to `run_rows` assignments of rows to one expert."""
    active_experts = min(assignments, experts)
    return active_experts + (assignments - active_experts) // run_rows


class ExpertScratchSizes(NamedTuple):
    """The bytes of each part of the experts' scratch space, in order. matmul/experts.cu describes the parts."""

    inputs: int  # the prepared activations of whichever matmul is next
    outputs: int  # of the last matmul
    sorted_rows: int
    runs: int


def expert_scratch_sizes(
    formats: Sequence[str], rows: int, width: int, inner_width: int, experts: int, used: int
) -> ExpertScratchSizes:
    """Size the scratch space for `rows` rows that each use `used` of `experts` experts.

    `formats` are those of the gate, up and down matrices.
    """
    gate_format, up_format, down_format = formats
    assignments = rows * used
    tiles = max_expert_runs(assignments, experts, TILE_ROWS)
    sorted_rows = tiles * TILE_ROWS
    largest_inputs_bytes = max(
        matmul_scratch_bytes(gate_format, sorted_rows, width),
        matmul_scratch_bytes(up_format, sorted_rows, width),
        matmul_scratch_bytes(down_format, sorted_rows, inner_width),
    )
    output_floats = sorted_rows * max(width, inner_width)
    return ExpertScratchSizes(
        inputs=aligned(largest_inputs_bytes),
        outputs=aligned(WORD_BYTES * output_floats),
        sorted_rows=aligned(WORD_BYTES * assignments),
        runs=aligned(WORD_BYTES * _EXPERT_RUN_INTS * (1 + tiles)),
    )


def experts_scratch_bytes(
    formats: Sequence[str], rows: int, width: int, inner_width: int, experts: int, used: int
) -> int:
    """The whole scratch space of `mix_experts`."""
    return sum(expert_scratch_sizes(formats, rows, width, inner_width, experts, used))


def padded_head_dim(head_dim: int) -> int:
    """The size of head that the KV cache stores, and that attention is compiled for."""
    return next((size for size in HEAD_DIMS if size >= head_dim), head_dim)


def page_bytes(kv_heads: int, head_dim: int, key_type: str, value_type: str | None) -> int:
    """The size of one page of one layer's KV cache."""
    blocks_of_32 = kv_heads * PAGE_TOKENS * padded_head_dim(head_dim) // 32
    return blocks_of_32 * (KV_CACHE_TYPES[key_type] + (KV_CACHE_TYPES[value_type] if value_type else 0))


def batch_ints(batch: ForwardBatch) -> int:
    """The length of a batch's copy on the device, in which each group's page tables follow their length."""
    return batch.data.size + len(batch.page_tables)


def max_split_tasks(max_sequences: int, max_pages: int) -> int:
    """The most single-split attention tasks that a step may have. attention/tasks.py defines tasks and splits."""
    splits_per_sequence = divide_up(max_pages * PAGE_TOKENS, SPLIT_TOKENS)
    return min(MAX_SPLIT_TASKS, max_sequences * splits_per_sequence)


def attention_scratch_bytes(kv_heads: int, head_dim: int, max_sequences: int, max_pages: int) -> int:
    """The scratch space of attention: the partial results of the tasks that take a single split."""
    partial_floats = padded_head_dim(head_dim) + 2  # an output, and its softmax's maximum and sum
    return max_split_tasks(max_sequences, max_pages) * kv_heads * TILE_QUERIES * partial_floats * WORD_BYTES


def attention_task_list_ints(group_size: int, max_tokens: int, max_sequences: int, max_pages: int) -> int:
    """The length of the list of attention's tasks, with its header. `group_size` query heads share a KV head."""
    max_tiles = max_tokens * group_size // TILE_QUERIES + max_sequences
    return TASK_INTS * (1 + max_tiles + max_split_tasks(max_sequences, max_pages))
