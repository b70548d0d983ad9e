"""Attention over pages that several sequences share, and work that the CPU divides among many threads."""

from contextlib import closing

import numpy as np
import pytest

from tests.kernels.devices import cpu_names, open_named
from tests.kernels.test_contract_attention import largest_error, random_qkv, rope_for
from tests.kernels.test_contract_logits import hard_rows
from tests.support.buffers import filled, ints
from treadle.kernels.batch import PAGE_TOKENS, ForwardBatch, pages_for

CPU_NAMES = cpu_names()


def page_tables(branches):
    """Each branch is (parent, shared tokens, position, rows): it has its parent's pages for the shared tokens."""
    tables, used = [], 0
    for parent, shared_tokens, position, rows in branches:
        shared = [] if parent is None else tables[parent][: shared_tokens // PAGE_TOKENS]
        own = pages_for(position + rows) - len(shared)
        tables.append([*shared, *range(used, used + own)])
        used += own
    return tables, used


def attend_branches(backend, shape, branches, groups, types=("f16", "f16"), **options):
    """Returns every branch's output rows, from one step for each of the `groups` of branches."""
    heads, kv_heads, head_dim = shape
    tables, pages = page_tables(branches)
    contents, *queries = random_qkv(shape, pages * PAGE_TOKENS, *(rows for *_, rows in branches))
    cache, batch = (
        backend.cache(pages, kv_heads, head_dim, *types),
        ForwardBatch(len(contents), len(branches), pages, 1),
    )
    batch.add([0] * len(contents), 0, range(pages), outputs=0)
    backend.rope_store(filled(backend, contents, batch.rows), cache, rope_for(2, len(contents)), batch)
    results = []
    for group in groups:
        batch.clear()
        for index in group:
            batch.add([0] * len(queries[index]), branches[index][2], tables[index], outputs=0)
        qkv = filled(backend, np.concatenate([queries[index] for index in group]), batch.rows)
        out = backend.buffer(batch.rows, heads * head_dim)
        backend.attend(out, qkv, cache, head_dim**-0.5, batch, **options)
        results.append(backend.read(out))
    return np.concatenate(results)


TREE = [
    (None, 0, 700, 1),
    (None, 0, 400, 2),  # shares nothing
    (0, 640, 650, 3),
    (0, 400, 401, 1),  # leaves within a split
    (2, 656, 660, 20),
    (0, 256, 256, 1),  # its first row begins a split
    (0, 112, 300, 1),  # shares less than a split
    (3, 400, 520, 9),
    (1, 384, 384, 1),
]


@pytest.mark.parametrize("window", [0, 200, 515])
@pytest.mark.parametrize(("shape", "cache_type"), [((6, 2, 40), "f16"), ((4, 1, 96), "q8_0")])
def test_sequences_that_share_pages_get_the_bits_that_each_gets_alone(backend, reference, shape, cache_type, window):
    everyone, options = range(len(TREE)), {"types": (cache_type, cache_type), "window": window}
    together = attend_branches(backend, shape, TREE, [everyone], **options)
    alone = attend_branches(backend, shape, TREE, [[index] for index in everyone], **options)
    np.testing.assert_array_equal(together, alone)
    expected = attend_branches(reference, shape, TREE, [everyone], **options)
    np.testing.assert_allclose(together, expected, atol=3e-2 if cache_type == "q8_0" else largest_error(backend))


@pytest.mark.skipif(not CPU_NAMES, reason="it is about the CPU's threads")
@pytest.mark.parametrize("window", [0, 9000])
def test_a_context_that_takes_several_rounds_has_the_same_bits_on_any_threads(reference, window):
    shape, branches = (16, 1, 16), [(None, 0, 40_000, 2), (0, 39_000, 39_500, 1), (0, 20_000, 20_001, 11)]
    expected = attend_branches(reference, shape, branches, [range(3)], window=window)
    for name in CPU_NAMES[:2]:  # Each by itself: the second may be `portable`, which on x86 has no fused multiply-add.
        results = []
        for threads in (1, 2, 9, 128):
            with closing(open_named(name, threads)) as backend:
                results.append(attend_branches(backend, shape, branches, [range(3)], window=window))
            np.testing.assert_array_equal(results[-1], results[0])
        np.testing.assert_allclose(results[0], expected, atol=1e-3)


@pytest.mark.parametrize("name", CPU_NAMES)
@pytest.mark.parametrize("k", [1, 40, 128])
def test_top_k_is_exact_when_many_threads_share_each_row(reference, name, k):
    logits = hard_rows(49_157)
    rows = ints(range(len(logits)))
    with closing(open_named(name, 64)) as backend:
        got, expected = (
            implementation.top_k(filled(implementation, logits), rows, k) for implementation in (backend, reference)
        )
    np.testing.assert_array_equal(got[0], expected[0])
    np.testing.assert_array_equal(got[1], expected[1])
