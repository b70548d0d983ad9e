"""Steps for prompts whose images must each be computed whole, in integers alone."""

import random

import numpy as np
import pytest

from treadle.kernels.batch import pages_for
from treadle.workers.engine.scheduler import Scheduler
from treadle.workers.kv_cache.manager import KvCacheManager
from treadle.workers.kv_cache.paged_group import running_window_pages
from treadle.workers.kv_cache.sequences import Sequence, Slot
from treadle.workers.protocol.images import ImageSpan

WINDOW_TOKENS = 24
SPAN_TOKENS = 100
BUDGET_TOKENS = 32


def slot_with_images(number, rng):
    spans = []
    length = rng.randrange(1, 200)
    for _ in range(rng.randrange(1, 4)):
        spans.append(ImageSpan(length, 10, 10, rng.randbytes(1), b""))
        length += SPAN_TOKENS + rng.randrange(1, 60)
    return Slot(number, (Sequence([number] * length, b"", images=tuple(spans)),))


@pytest.mark.parametrize("seed", range(10))
def test_no_step_cuts_an_image_and_every_prompt_ends_even_if_the_windows_crowd_their_pool(seed):
    rng = random.Random(seed)
    window_pages = 2 * running_window_pages(WINDOW_TOKENS) + rng.choice([1, pages_for(SPAN_TOKENS)])
    cache = KvCacheManager(400, [(WINDOW_TOKENS, window_pages)])
    scheduler = Scheduler(cache, 8, BUDGET_TOKENS, BUDGET_TOKENS, has_whole_spans=True)
    for number in range(8):
        scheduler.add(slot_with_images(number, rng))

    for _ in range(2000):
        for slot in scheduler.running:
            sequence = slot.sequences[0]
            if (awaited := sequence.awaited_image) and rng.random() < 0.5:
                sequence.image_embeddings[awaited.start] = np.zeros(0, np.float32)
        chunks = scheduler.schedule()
        assert sum(chunk.token_count for chunk in chunks) <= BUDGET_TOKENS + SPAN_TOKENS + len(chunks)
        for chunk in chunks:
            start = chunk.sequence.computed_tokens
            end = start + chunk.token_count
            for span in chunk.sequence.images:
                if span.start < end and start < span.end:
                    assert end >= span.end
                    assert span.start in chunk.sequence.image_embeddings
        cache.commit(chunks)
        for chunk in chunks:
            if chunk.is_last:
                scheduler.remove(chunk.slot)
    assert scheduler.running == scheduler.waiting == []
