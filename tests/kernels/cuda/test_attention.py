"""How attention is cut into tasks, which must not show in its results."""

import random

import numpy as np
import pytest

from tests.kernels.test_contract_attention import attention, random_qkv
from tests.support.cuda import open_cuda_backend
from treadle.kernels.batch import ForwardBatch, pages_for
from treadle.kernels.cuda import layouts
from treadle.kernels.cuda.attention.tasks import list_attention_tasks


@pytest.mark.parametrize(("cache_type", "window"), [("f16", 0), ("q8_0", 0), ("f16", 30)])
def test_splits_done_apart_give_the_bits_of_splits_done_by_one_warp(gpu, monkeypatch, cache_type, window):
    shape, results = (4, 2, 16), []
    for most in (1, 7, 512):  # None of the tiles, some of them, and as many as the batch has room for.
        monkeypatch.setattr(layouts, "MAX_SPLIT_TASKS", most)
        steps = [(280, 128), (1, 1), (19, 1)]
        got = attention(
            open_cuda_backend(gpu), shape, random_qkv(shape, 300, 130), steps, 0, [cache_type] * 2, window=window
        )
        results.append(np.concatenate(got))
    np.testing.assert_array_equal(results[0], results[1])
    np.testing.assert_array_equal(results[0], results[2])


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


@pytest.mark.parametrize(("head_dim", "cache_type"), [(80, "f16"), (128, "f16"), (128, "q8_0"), (256, "q8_0")])
def test_the_larger_heads_match_the_reference(gpu, reference, head_dim, cache_type):
    shape, types = (4, 1, head_dim), (cache_type, cache_type)
    sequences, steps = random_qkv(shape, 131), [(130,), (1,)]
    got, expected = (
        attention(backend, shape, sequences, steps, 0, types)[0] for backend in (open_cuda_backend(gpu), reference)
    )
    np.testing.assert_allclose(got, expected, atol=3e-2)
    assert np.abs(got - expected).mean() < 1e-3


@pytest.mark.parametrize("seed", range(60))
def test_the_tasks_fit_their_room_and_cover_each_query_and_split_once(seed):
    rng = random.Random(seed)
    group, context = rng.choice([1, 3, 4, 16, 50]), rng.choice([40, 300, 9000, 100_000])
    counts = [rng.choice([1, 1, 2, 17, 40]) for _ in range(rng.randint(1, 40))]
    batch = ForwardBatch(sum(counts), len(counts), pages_for(context), 1)
    batch.clear()
    for count in counts:
        batch.add(
            [0] * count, rng.choice([context - count, rng.randint(0, context - count)]), batch.page_tables[0, 0], 0
        )
    room = np.empty(
        layouts.attention_task_list_ints(group, batch.rows.capacity, *batch.page_tables.shape[1:]), np.int32
    )
    (total, apart, _, _), *tasks = room[: list_attention_tasks(room, batch, group)].reshape(-1, 4).tolist()

    assert total == len(tasks)
    assert apart <= layouts.max_split_tasks(*batch.page_tables.shape[1:])
    assert [split >= 0 for *_, split in tasks] == [index < apart for index in range(total)]
    queries = []
    for index, (sequence, first, count, split) in enumerate(tasks):
        assert 1 <= count <= 16
        assert (
            batch.sequence_indices[first // group] == batch.sequence_indices[(first + count - 1) // group] == sequence
        )
        if split == 0:
            splits = batch.positions[(first + count - 1) // group] // 128 + 1
            assert tasks[index : index + splits] == [[sequence, first, count, i] for i in range(splits)]
            apart -= splits
        queries += range(first, first + count) if split <= 0 else []
    assert apart == 0
    assert sorted(queries) == list(range(sum(counts) * group))
