"""Divides a step's attention into the tasks of attention.cu. One warp runs a task for one KV head.

A query is one head of one row. A tile is up to `TILE_QUERIES` queries of one sequence that share a KV head. A split is
`SPLIT_TOKENS` positions of the context (split-KV). A task is a tile with either one of its splits or all of them.
"""

import numpy as np

from treadle.kernels.batch import ForwardBatch
from treadle.kernels.cuda.layouts import SPLIT_TOKENS, TASK_INTS, TILE_QUERIES, max_split_tasks
from treadle.kernels.tensors import Ints

_ALL_SPLITS = -1  # as in attention.cu


def list_attention_tasks(out: Ints, batch: ForwardBatch, group_size: int) -> int:
    """Write the list of tasks to `out`, and return how many integers it took.

    The list is [1 + tasks, TASK_INTS]: a header, and then a `Task` of attention.cu in each row. The tiles with the
    longest contexts get a task for each split, while the scratch space has room for their results.
    `group_size` is how many query heads share a KV head.
    """
    query_starts = batch.query_starts[: batch.sequences.count + 1] * group_size  # [sequences + 1]
    tiles_per_sequence = -(-np.diff(query_starts) // TILE_QUERIES)

    # These are all [tiles].
    sequences = np.arange(len(tiles_per_sequence)).repeat(tiles_per_sequence)
    first_queries = query_starts[sequences] + _concatenated_ranges(tiles_per_sequence) * TILE_QUERIES
    query_counts = np.minimum(TILE_QUERIES, query_starts[sequences + 1] - first_queries)
    last_rows = (first_queries + query_counts - 1) // group_size
    split_counts = batch.positions[last_rows] // SPLIT_TOKENS + 1

    longest_first = np.argsort(-split_counts, kind="stable")
    sorted_split_counts = split_counts[longest_first]
    has_room = sorted_split_counts.cumsum() <= max_split_tasks(*batch.page_tables.shape[1:])
    is_split = (sorted_split_counts > 1) & has_room
    tasks_per_tile = np.where(is_split, sorted_split_counts, 1)
    tile_of_task = longest_first.repeat(tasks_per_tile)

    task_list = out[: TASK_INTS * (1 + len(tile_of_task))].reshape(-1, TASK_INTS)
    task_list[0, 0] = len(tile_of_task)
    task_list[0, 1] = tasks_per_tile[is_split].sum()  # how many tasks cover a single split. They come first
    task_list[1:, 0] = sequences[tile_of_task]
    task_list[1:, 1] = first_queries[tile_of_task]
    task_list[1:, 2] = query_counts[tile_of_task]
    task_list[1:, 3] = np.where(is_split.repeat(tasks_per_tile), _concatenated_ranges(tasks_per_tile), _ALL_SPLITS)
    return task_list.size


def _concatenated_ranges(lengths: Ints) -> Ints:
    """Return range(length) for each length, end to end: [2, 3] gives [0, 1, 0, 1, 2]."""
    starts = lengths.cumsum() - lengths
    return np.asarray(np.arange(lengths.sum()) - starts.repeat(lengths))
