"""How attention is cut into tasks, which must not show in its results."""

import random

import numpy as np
import pytest

from tests.kernels.test_contract_attention import attention, largest_error, random_qkv, rope_for
from tests.support.buffers import filled, floats
from tests.support.cuda import open_cuda_backend
from treadle.kernels.batch import ForwardBatch, pages_for
from treadle.kernels.cuda import layouts
from treadle.kernels.cuda.attention.tasks import AttentionWork, plan_attention


def attend_after(backend, context, rows, cache_type, window):
    """Attend with the last `rows` rows of a long context, whose table repeats a few pages."""
    rng, heads, head_dim, pages = np.random.default_rng(0), 6, 16, 7
    batch = ForwardBatch(16 * pages, 1, pages_for(context), 1)
    cache = backend.cache(pages, 1, head_dim, cache_type, cache_type)
    batch.add([0] * 16 * pages, 0, range(pages), outputs=0)
    qkv = filled(backend, 2 * rng.standard_normal((16 * pages, (heads + 2) * head_dim)), batch.rows)
    backend.rope_store(qkv, cache, rope_for(head_dim), batch)
    batch.clear()
    batch.add([0] * rows, context - rows, rng.integers(0, pages, pages_for(context)), outputs=0)
    out = backend.buffer(batch.rows, heads * head_dim)
    backend.attend(out, qkv, cache, 0.25, batch, window, sinks=backend.vector(floats(np.arange(heads) * 3)))
    return backend.read(out)


@pytest.mark.parametrize(
    ("context", "rows", "cache_type", "window"), [(9000, 1, "f16", 0), (9000, 2, "q8_0", 6100), (2300, 5, "f16", 0)]
)
def test_splits_give_the_same_bits_in_tasks_of_any_size(gpu, reference, monkeypatch, context, rows, cache_type, window):
    monkeypatch.setattr(layouts, "ATTENTION_BLOCKS_PER_MULTIPROCESSOR", 1)
    results = []
    for thread_blocks in (1, 2, 4, 64):  # One task for all the splits, and then tasks of 16, of 4 or 16, and of 1.
        monkeypatch.setattr(gpu, "multiprocessors", thread_blocks)
        results.append(attend_after(open_cuda_backend(gpu), context, rows, cache_type, window))
        np.testing.assert_array_equal(results[-1], results[0])
    tolerance = largest_error(open_cuda_backend(gpu))
    np.testing.assert_allclose(results[0], attend_after(reference, context, rows, cache_type, window), atol=tolerance)


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
def test_what_lies_before_a_window_may_be_nan(gpu, cache_type):
    shape, steps, results = (4, 2, 16), [(171,), (1,), (8,)], []
    [sequence] = random_qkv(shape, 180)
    for stale in (0, np.nan):
        sequence[:150] = stale  # to the middle of a page of the second split
        [got] = attention(open_cuda_backend(gpu), shape, [sequence], steps, 0, [cache_type] * 2, window=22)
        results.append(got[171:])
    assert np.isfinite(results[1]).all()
    np.testing.assert_array_equal(*results)


@pytest.mark.tier2
@pytest.mark.parametrize(("head_dim", "cache_type"), [(80, "f16"), (128, "f16"), (128, "q8_0"), (256, "q8_0")])
def test_the_larger_heads_match_the_reference(gpu, reference, head_dim, cache_type):
    shape, types = (4, 1, head_dim), (cache_type, cache_type)
    sequences, steps = random_qkv(shape, 131), [(130,), (1,)]
    got, expected = (
        attention(backend, shape, sequences, steps, 0, types)[0] for backend in (open_cuda_backend(gpu), reference)
    )
    np.testing.assert_allclose(got, expected, atol=3e-2)
    assert np.abs(got - expected).mean() < 1e-3


def random_step(rng, streams):
    """Return each stream's rows and context: alike or ragged, and decoding, with drafts or beside prompts."""
    if rng.random() < 0.3:  # a few of some splits, among many that fill little of their one split
        contexts = [rng.choice([300, 896, 2000])] * rng.randint(1, 3) + [rng.randint(1, 16)] * streams
        return [(1, context) for context in contexts[:streams]]
    longest = rng.choice([100, 1100, 9000, 32_768, 131_072])
    shortest = rng.choice([1, longest])
    row_choices = rng.choice([[1], [1, 4, 16], [1] * 30 + [512]])
    contexts = [
        longest,
        *(rng.randint(shortest, rng.choice([longest, min(shortest + 50, longest)])) for _ in range(streams - 1)),
    ]
    return [(min(rng.choice(row_choices), context), context) for context in contexts]


@pytest.mark.parametrize("streams", [1, 2, 3, 8, 33, 64, 200, 256])
def test_no_warp_gets_more_than_twice_its_even_share_of_pages_beyond_one_split(streams):
    """The four warps of a thread block share each split's work equally, so a block's load stands for each of theirs."""
    rng = random.Random(streams)
    for _ in range(40):
        step = random_step(rng, streams)
        kv_heads, group_size, head_dim = rng.choice([(8, 4, 128), (1, 20, 576), (2, 7, 64), (32, 1, 256)])
        window = rng.choice([5, 128, 4096, *[2**31 - 1] * 3])
        batch = ForwardBatch(sum(rows for rows, _ in step), streams, pages_for(step[0][1]), 1)
        for rows, context in step:
            batch.add([0] * rows, context - rows, batch.page_tables[0, 0], 0)
        limits = batch.page_tables.shape[1:]
        sizes = layouts.attention_sizes(kv_heads, head_dim, *limits)
        thread_blocks = min(sizes.thread_blocks, 2 * rng.choice([40, 108, 132, 170]))
        block_queries = layouts.attention_block_queries(head_dim)
        work = AttentionWork(kv_heads, group_size, block_queries, thread_blocks, window)

        room = np.empty(layouts.attention_plan_ints(group_size, batch.rows.capacity, *limits), np.int32)
        plan = room[: plan_attention(room, batch, batch.positions, work)].reshape(-1, layouts.TASK_INTS)
        _, first_queries, query_counts, first_splits, end_splits, slots = plan[1 : 1 + plan[0, 0]].T
        first_pages = np.maximum(batch.positions[first_queries // group_size] - window + 1, 0) // 16
        end_pages = batch.positions[(first_queries + query_counts - 1) // group_size] // 16 + 1
        pages = np.minimum(end_pages, 8 * end_splits) - np.maximum(first_pages, 8 * first_splits)
        assert pages.min() > 0

        # Between them, a query block's tasks have each of its pages once, and the blocks have each query once.
        blocks, first_tasks, block_of_task = np.unique(first_queries, return_index=True, return_inverse=True)
        np.testing.assert_array_equal(np.bincount(block_of_task, pages), (end_pages - first_pages)[first_tasks])
        np.testing.assert_array_equal(np.diff(blocks, append=batch.rows.count * group_size), query_counts[first_tasks])
        used_slots = np.sort(slots[slots >= 0])
        np.testing.assert_array_equal(used_slots, np.arange(len(used_slots)))
        assert len(used_slots) * kv_heads * block_queries * (head_dim + 4) * 4 <= sizes.partials_bytes

        loads = np.bincount(np.arange(len(pages) * kv_heads) % thread_blocks, pages.repeat(kv_heads))
        assert loads.max() <= 2 * loads.sum() / thread_blocks + 8
