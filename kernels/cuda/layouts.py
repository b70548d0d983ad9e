"""What each thing takes in a GPU's memory, and which variant of the kernels serves it. Needs no GPU.

formats.cuh and cache.cuh describe the layouts. The planner counts with these functions, and the backend allocates by
them.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from treadle.kernels.backend import CACHE_TYPES, PAGE_TOKENS
from treadle.kernels.codebooks import CODEBOOK_FORMATS, codebook
from treadle.kernels.cuda.sources import Variant

ALIGNMENT_BYTES = 256
STAGING_BYTES = 16 << 20  # through which weights and the sampler's arrays pass
STRIP_ROWS, PANEL_COLUMNS, TILE_ROWS = 16, 256, 8
SPLIT_TOKENS, TILE_QUERIES = 128, 16
MAX_SPLIT_TASKS = 512  # enough warps to fill any GPU; it bounds the memory for their results
HEAD_DIMS = (32, 64, 96, 128, 256)  # a head is filled out to the next of these

ROWS, LOGITS, EXPERTS = Variant("rows.cu"), Variant("logits.cu"), Variant("experts.cu")


class Layout(NamedTuple):
    low_bits: int  # that a weight has in each of the two planes; the rest of a block is kept as its scales
    high_bits: int
    block_columns: int  # in a GGUF file
    block_bytes: int


LAYOUTS = {
    "F32": Layout(16, 16, 1, 4),
    "F16": Layout(16, 0, 1, 2),
    "BF16": Layout(16, 0, 1, 2),
    "Q8_0": Layout(8, 0, 32, 34),
    "Q4_0": Layout(4, 0, 32, 18),
    "Q4_1": Layout(4, 0, 32, 20),
    "Q5_0": Layout(4, 1, 32, 22),
    "Q5_1": Layout(4, 1, 32, 24),
    "IQ4_NL": Layout(4, 0, 32, 18),
    "MXFP4": Layout(4, 0, 32, 17),
    "Q2_K": Layout(2, 0, 256, 84),
    "Q3_K": Layout(2, 1, 256, 110),
    "Q4_K": Layout(4, 0, 256, 144),
    "Q5_K": Layout(4, 1, 256, 176),
    "Q6_K": Layout(4, 2, 256, 210),
    "IQ4_XS": Layout(4, 0, 256, 136),
    "IQ1_S": Layout(1, 0, 256, 50),
    "IQ1_M": Layout(1, 0, 256, 56),
    "IQ2_XXS": Layout(1, 0, 256, 66),
    "IQ2_XS": Layout(1, 0, 256, 74),
    "IQ2_S": Layout(1, 0, 256, 82),
    "IQ3_XXS": Layout(2, 0, 256, 98),
    "IQ3_S": Layout(2, 0, 256, 110),
    "TQ1_0": Layout(1, 0, 256, 54),
    "TQ2_0": Layout(2, 0, 256, 66),
}


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def aligned(size_bytes: int) -> int:
    return divide_up(size_bytes, ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def matrix_bytes(format: str, rows: int, columns: int) -> int:
    layout = LAYOUTS[format]
    row_bytes = PANEL_COLUMNS // layout.block_columns * layout.block_bytes + 4 * (layout.block_columns == 1)
    return divide_up(rows, STRIP_ROWS) * STRIP_ROWS * divide_up(columns, PANEL_COLUMNS) * row_bytes


def codebook_bytes(format: str) -> int:
    """The format's codebook, if it has one. A backend holds one copy for all its matrices of that format."""
    return codebook(format).nbytes if format in CODEBOOK_FORMATS else 0


def inputs_bytes(format: str, rows: int, columns: int) -> int:
    """The scratch space of a matmul."""
    tile = 4096 + 32 + 128 if LAYOUTS[format].block_columns == 1 else 2048 + 256 + 128
    return divide_up(rows, TILE_ROWS) * divide_up(columns, PANEL_COLUMNS) * tile


def max_runs(choices: int, experts: int, run_rows: int) -> int:
    """The most runs of up to `run_rows` that it can take to hold `choices`, if no run has two experts."""
    chosen = min(choices, experts)
    return chosen + (choices - chosen) // run_rows


def experts_parts(
    formats: Sequence[str], rows: int, width: int, inner_width: int, experts: int, used: int
) -> list[int]:
    """The bytes of each part of the experts' scratch space: inputs, outputs, shares, choices, places and runs.

    `formats` are those of the router, gate, up and down matrices.
    """
    tiles = max_runs(rows * used, experts, TILE_ROWS)
    places = tiles * TILE_ROWS
    inputs = max(map(inputs_bytes, formats, (rows, places, places, places), (width, width, width, inner_width)))
    words = max(rows * experts, places * max(width, inner_width)), *[rows * used] * 3, 3 * (1 + tiles)
    return [aligned(inputs), *(aligned(4 * count) for count in words)]


def experts_bytes(formats: Sequence[str], rows: int, width: int, inner_width: int, experts: int, used: int) -> int:
    """The scratch space of `add_experts`."""
    return sum(experts_parts(formats, rows, width, inner_width, experts, used))


def padded_dim(head_dim: int) -> int:
    return next(size for size in HEAD_DIMS if size >= head_dim)


def page_bytes(kv_heads: int, head_dim: int, key_type: str, value_type: str) -> int:
    blocks = kv_heads * PAGE_TOKENS * padded_dim(head_dim) // 32
    return blocks * (CACHE_TYPES[key_type] + CACHE_TYPES[value_type])


def split_tasks(max_sequences: int, max_pages: int) -> int:
    return min(MAX_SPLIT_TASKS, max_sequences * divide_up(max_pages * PAGE_TOKENS, SPLIT_TOKENS))


def parts_bytes(kv_heads: int, head_dim: int, max_sequences: int, max_pages: int) -> int:
    """The scratch space of attention."""
    return split_tasks(max_sequences, max_pages) * kv_heads * TILE_QUERIES * (padded_dim(head_dim) + 2) * 4


def work_ints(group: int, max_tokens: int, max_sequences: int, max_pages: int) -> int:
    """The list of attention's tasks."""
    return 4 * (1 + max_tokens * group // TILE_QUERIES + max_sequences + split_tasks(max_sequences, max_pages))


def matmul_variant(format: str) -> Variant:
    constants = ((name.upper(), value) for name, value in LAYOUTS[format]._asdict().items())
    return Variant("matmul.cu", (("FORMAT", format), *constants))


def attention_variant(head_dim: int, key_type: str, value_type: str) -> Variant:
    quantised = ("QUANTISED_KEYS", int(key_type != "f16")), ("QUANTISED_VALUES", int(value_type != "f16"))
    return Variant("attention.cu", (("DIM", padded_dim(head_dim)), *quantised))


def every_variant() -> Iterator[Variant]:
    yield from (ROWS, LOGITS, EXPERTS)
    yield from map(matmul_variant, LAYOUTS)
    yield from (attention_variant(*each) for each in product(HEAD_DIMS, CACHE_TYPES, CACHE_TYPES))
