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
TABLES_HEADER_INTS = 2  # before a batch's page tables, as in attention/cache.cuh

# Matmul, as in formats/layout.cuh.
STRIP_ROWS = 16  # the rows of weights that a tensor core takes at once
PANEL_COLUMNS = 256  # a strip is stored, and multiplied, this many columns at a time
TILE_ROWS = 8  # the rows of activations that a tensor core takes at once
_HALF_INPUTS_BYTES = 4096 + 64  # the size of `HalfInputs` in matmul/inputs.cuh
_QUANT_INPUTS_BYTES = 2048 + 256 + 64
ARRIVAL_COUNTERS = 16_384  # by which matmul's blocks find the last to finish a panel
_EXPERT_RUN_INTS = 3  # the size of `ExpertRun`

BACKEND_BYTES = STAGING_BYTES + WORD_BYTES * ARRIVAL_COUNTERS  # what a backend takes for any model

# Attention, as in attention/attention.cu.
SPLIT_TOKENS = 128
MERGE_BRANCHES = 4
TILE_QUERIES = 16
TASK_INTS = 6  # the size of `Task`
HEAD_DIMS = (32, 64, 96, 128, 256, 512, 576)  # a head is padded to the next of these
ATTENTION_BLOCKS_PER_MULTIPROCESSOR = 2
_ATTENTION_THREADS = 128
_LANE_VALUES = {32: 4, 96: 8}  # `LANE_VALUES` in split.cuh, for the sizes of head where it is not a sixteenth
_MAX_ATTENTION_BLOCKS = 264  # enough for an H100. A plan must hold for any GPU, and scratch space grows with these
# A cut query block is longer than the share, so there are fewer of them than thread blocks. A node is over a quarter of
# the share, so a thread block's share has under 4 nodes. Each cut block adds at most one more at each end.
_SLOTS_PER_ATTENTION_BLOCK = MERGE_BRANCHES + 2


class WeightLayout(NamedTuple):
    """How one format of weights is stored: two planes of bits, and the rest of each block's bytes as its scales."""

    low_bits: int  # for each weight, in the first plane
    high_bits: int  # for each weight, in the second plane
    block_columns: int  # of a block in a GGUF file
    block_bytes: int

    @property
    def is_float(self) -> bool:
        return self.block_columns == 1

    @property
    def input_kind(self) -> int:
        """The form of the activations that it multiplies, as an `InputKind` of matmul/inputs.cuh."""
        return {1: 0, 32: 1, PANEL_COLUMNS: 2}[self.block_columns]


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


def _inputs_bytes(format: str, rows: int, columns: int, heads: int = 1) -> int:
    """The size of activations [rows, heads, columns] that are prepared for weights of `format`."""
    tile_bytes = _HALF_INPUTS_BYTES if WEIGHT_LAYOUTS[format].is_float else _QUANT_INPUTS_BYTES
    return aligned(divide_up(rows, TILE_ROWS) * heads * divide_up(columns, PANEL_COLUMNS) * tile_bytes)


def matmul_scratch_bytes(format: str, rows: int, columns: int, heads: int = 1) -> int:
    """The scratch space of a matmul, in either half of which its activations may lie."""
    return 2 * _inputs_bytes(format, rows, columns, heads)


def max_expert_runs(assignments: int, experts: int, run_rows: int) -> int:
    """The most runs that any routing can need. A run is up to `run_rows` assignments of rows to one expert."""
    active_experts = min(assignments, experts)
    return active_experts + (assignments - active_experts) // run_rows


class ExpertScratchSizes(NamedTuple):
    """The bytes of each part of the experts' scratch space, in order. matmul/experts.cu describes the parts."""

    inputs: int  # the prepared activations of gate and up
    down_inputs: int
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
    output_floats = sorted_rows * max(width, inner_width)
    return ExpertScratchSizes(
        inputs=max(_inputs_bytes(format, sorted_rows, width) for format in (gate_format, up_format)),
        down_inputs=_inputs_bytes(down_format, sorted_rows, inner_width),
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
    return next(size for size in HEAD_DIMS if size >= head_dim)


def page_bytes(kv_heads: int, head_dim: int, key_type: str, value_type: str | None) -> int:
    """The size of one page of one layer's KV cache."""
    blocks_of_32 = kv_heads * PAGE_TOKENS * padded_head_dim(head_dim) // 32
    return blocks_of_32 * (KV_CACHE_TYPES[key_type] + (KV_CACHE_TYPES[value_type] if value_type else 0))


def batch_ints(batch: ForwardBatch) -> int:
    """The length of a batch's copy on the device, with the header of its page tables."""
    return batch.data.size + TABLES_HEADER_INTS


def attention_block_queries(head_dim: int) -> int:
    """How many queries a thread block of attention takes at once: as many as it has registers for the outputs of."""
    return TILE_QUERIES * min(4, max(1, 512 // padded_head_dim(head_dim)))


class AttentionSizes(NamedTuple):
    """The limits of attention's work in a step, and its scratch space. attention/tasks.py defines the terms."""

    thread_blocks: int
    stack_levels: int  # of unfinished nodes, which each thread block keeps
    partials_bytes: int  # for the results of the tasks that are part of a query block
    stacks_bytes: int

    @property
    def scratch_bytes(self) -> int:
        return self.partials_bytes + self.stacks_bytes


def attention_sizes(kv_heads: int, head_dim: int, max_sequences: int, max_pages: int) -> AttentionSizes:
    max_splits = divide_up(max_pages * PAGE_TOKENS, SPLIT_TOKENS)
    thread_blocks = min(_MAX_ATTENTION_BLOCKS, kv_heads * max_sequences * max_splits)
    stack_levels = 0
    while MERGE_BRANCHES ** (stack_levels + 1) < max_splits:
        stack_levels += 1
    queries = attention_block_queries(head_dim)
    dim = padded_head_dim(head_dim)
    slots = thread_blocks * min(_SLOTS_PER_ATTENTION_BLOCK, max_splits)
    # A lane has a sixteenth of the dimensions, or more in a small head, of every eighth query. Its softmax adds 2.
    lane_floats = queries // 8 * (_LANE_VALUES.get(dim, dim // 16) + 2)
    return AttentionSizes(
        thread_blocks,
        stack_levels,
        partials_bytes=aligned(WORD_BYTES * slots * queries * (dim + 4)),
        stacks_bytes=aligned(WORD_BYTES * thread_blocks * stack_levels * _ATTENTION_THREADS * lane_floats),
    )


def attention_plan_ints(group_size: int, max_tokens: int, max_sequences: int, max_pages: int) -> int:
    """The length of a step's plan of attention. `group_size` query heads share a KV head."""
    max_splits = divide_up(max_pages * PAGE_TOKENS, SPLIT_TOKENS)
    query_blocks = max_tokens * group_size // TILE_QUERIES + max_sequences
    nodes = min(_SLOTS_PER_ATTENTION_BLOCK * _MAX_ATTENTION_BLOCKS, query_blocks * max_splits)
    return TASK_INTS * (1 + query_blocks + nodes)
