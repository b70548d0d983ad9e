"""Divides a step's attention into the tasks of attention.cu, so that every thread block gets about as much to do.

A query is one head of one row. A query block is some queries of one sequence that share a KV head. A split is
`SPLIT_TOKENS` positions of the context (split-KV). A task is a query block with all of its splits, or with those of one
node of the tree in which splits are merged (merge.cuh).

The share is the step's pages divided by the thread blocks. No task is longer than the share, or than one split, and
the blocks take the tasks in turn, longest first. So no block gets more than the share and one task.
"""

from typing import NamedTuple

import numpy as np

from treadle.kernels.batch import PAGE_TOKENS, ForwardBatch
from treadle.kernels.cuda.layouts import MERGE_BRANCHES, SPLIT_TOKENS, TASK_INTS
from treadle.kernels.tensors import Ints

_NO_SLOT = -1
_SPLIT_PAGES = SPLIT_TOKENS // PAGE_TOKENS
_SEQUENCE, _FIRST_QUERY, _QUERY_COUNT, _FIRST_SPLIT, _END_SPLIT, _SLOT = range(TASK_INTS)  # the fields of a `Task`


class AttentionWork(NamedTuple):
    """What the division of a batch depends on. Layers for which it is the same share one plan."""

    kv_heads: int
    group_size: int  # the query heads that share a KV head
    block_queries: int  # the most in a query block
    thread_blocks: int
    window_tokens: int


def plan_attention(out: Ints, batch: ForwardBatch, last_visible: Ints, work: AttentionWork) -> int:
    """Write the plan to `out`, and return how many integers it took.

    It has rows of `TASK_INTS`: a `PlanHeader`, the tasks, and then the query blocks that were cut into several tasks.
    `last_visible` [rows] is the last position that each row sees.
    """
    blocks = _query_blocks(batch, last_visible, work)
    pages = _count_pages(blocks, batch, last_visible, work)
    share_pages = max(_SPLIT_PAGES, int(pages.sum()) * work.kv_heads // work.thread_blocks)
    node_splits = 1
    while node_splits * MERGE_BRANCHES * _SPLIT_PAGES <= share_pages:
        node_splits *= MERGE_BRANCHES

    is_cut = pages > share_pages
    cut_blocks = blocks[is_cut]
    tasks = blocks
    if len(cut_blocks):
        tasks = np.concatenate([_cut_into_nodes(cut_blocks, node_splits), blocks[~is_cut]])
        pages = _count_pages(tasks, batch, last_visible, work)
    longest_first = (-pages).argsort(kind="stable")

    plan = out[: TASK_INTS * (1 + len(tasks) + len(cut_blocks))].reshape(-1, TASK_INTS)
    plan[0, :3] = len(tasks), len(cut_blocks), node_splits
    plan[1 : 1 + len(tasks)] = tasks[longest_first]
    plan[1 + len(tasks) :] = cut_blocks
    return plan.size


def _query_blocks(batch: ForwardBatch, last_visible: Ints, work: AttentionWork) -> Ints:
    """Return a `Task` [query blocks, TASK_INTS] for the whole of each query block."""
    query_starts = batch.query_starts[: batch.sequences.count + 1] * work.group_size
    first_queries = query_starts[:-1]
    end_queries = query_starts[1:]
    sequences = np.arange(len(first_queries))
    blocks_per_sequence = (end_queries - first_queries + (work.block_queries - 1)) // work.block_queries
    if (blocks_per_sequence != 1).any():
        sequences = sequences.repeat(blocks_per_sequence)
        first_queries = first_queries[sequences] + _concatenated_ranges(blocks_per_sequence) * work.block_queries
        end_queries = np.minimum(end_queries[sequences], first_queries + work.block_queries)

    first_visible = np.maximum(batch.positions[first_queries // work.group_size] - (work.window_tokens - 1), 0)
    blocks = np.empty((len(sequences), TASK_INTS), np.int32)
    blocks[:, _SEQUENCE] = sequences
    blocks[:, _FIRST_QUERY] = first_queries
    blocks[:, _QUERY_COUNT] = end_queries - first_queries
    blocks[:, _FIRST_SPLIT] = first_visible // SPLIT_TOKENS
    blocks[:, _END_SPLIT] = last_visible[(end_queries - 1) // work.group_size] // SPLIT_TOKENS + 1
    blocks[:, _SLOT] = _NO_SLOT
    return blocks


def _count_pages(tasks: Ints, batch: ForwardBatch, last_visible: Ints, work: AttentionWork) -> Ints:
    """Return how many pages each task reads. Its first and last splits may be only partly in view."""
    first_rows = tasks[:, _FIRST_QUERY] // work.group_size
    last_rows = (tasks[:, _FIRST_QUERY] + tasks[:, _QUERY_COUNT] - 1) // work.group_size
    first_pages = (batch.positions[first_rows] - (work.window_tokens - 1)) // PAGE_TOKENS
    end_pages = last_visible[last_rows] // PAGE_TOKENS + 1
    first_pages = np.maximum(first_pages, _SPLIT_PAGES * tasks[:, _FIRST_SPLIT])
    return np.asarray(np.minimum(end_pages, _SPLIT_PAGES * tasks[:, _END_SPLIT]) - first_pages)


def _cut_into_nodes(blocks: Ints, node_splits: int) -> Ints:
    """Return a task for each node that each block reaches into, and note each block's first slot in `blocks`."""
    first_nodes = blocks[:, _FIRST_SPLIT] // node_splits
    node_counts = (blocks[:, _END_SPLIT] - 1) // node_splits + 1 - first_nodes
    first_slots = node_counts.cumsum() - node_counts
    blocks[:, _SLOT] = first_slots
    tasks = blocks.repeat(node_counts, axis=0)
    slots = np.arange(len(tasks))
    node_starts = (slots + (first_nodes - first_slots).repeat(node_counts)) * node_splits
    tasks[:, _FIRST_SPLIT] = np.maximum(tasks[:, _FIRST_SPLIT], node_starts)
    tasks[:, _END_SPLIT] = np.minimum(tasks[:, _END_SPLIT], node_starts + node_splits)
    tasks[:, _SLOT] = slots
    return tasks


def _concatenated_ranges(lengths: Ints) -> Ints:
    """Return range(length) for each length, end to end: [2, 3] gives [0, 1, 0, 1, 2]."""
    starts = lengths.cumsum() - lengths
    return np.asarray(np.arange(lengths.sum()) - starts.repeat(lengths))
