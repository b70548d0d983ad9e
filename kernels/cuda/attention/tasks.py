"""Cuts a step's attention into the tasks of attention.cu, one for each warp and KV head."""

import numpy as np

from treadle.kernels.backend import Batch, Ints
from treadle.kernels.cuda.layouts import SPLIT_TOKENS, TILE_QUERIES, split_tasks


def list_work(out: Ints, batch: Batch, group: int) -> int:
    """Fill `out`, and return how much of it was used. The longest tiles get a task for each split, while those fit."""
    bounds = batch.starts[: batch.sequences.count + 1] * group
    tiles = -(-np.diff(bounds) // TILE_QUERIES)
    sequences = np.arange(len(tiles)).repeat(tiles)
    firsts = bounds[sequences] + _counting(tiles) * TILE_QUERIES
    counts = np.minimum(TILE_QUERIES, bounds[sequences + 1] - firsts)
    splits = batch.positions[(firsts + counts - 1) // group] // SPLIT_TOKENS + 1

    order = np.argsort(-splits, kind="stable")
    splits = splits[order]
    is_apart = (splits > 1) & (splits.cumsum() <= split_tasks(*batch.pages.shape))
    tasks = np.where(is_apart, splits, 1)
    chosen = order.repeat(tasks)
    listed = out[: 4 * (1 + len(chosen))].reshape(-1, 4)
    listed[0, :2] = len(chosen), tasks[is_apart].sum()
    listed[1:, 0], listed[1:, 1], listed[1:, 2] = sequences[chosen], firsts[chosen], counts[chosen]
    listed[1:, 3] = np.where(is_apart.repeat(tasks), _counting(tasks), -1)
    return listed.size


def _counting(lengths: Ints) -> Ints:
    """0 to length - 1 for each length, end to end."""
    return np.asarray(np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths))
