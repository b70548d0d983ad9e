"""Steps for prompts whose images must each be computed whole, in integers alone."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from treadle.kernels.batch import pages_for
from treadle.workers.engine.image_encoder import ImageEncoder
from treadle.workers.engine.scheduler import Scheduler
from treadle.workers.kv_cache.manager import KvCacheManager
from treadle.workers.kv_cache.paged_group import running_window_pages
from treadle.workers.kv_cache.sequences import Sequence, Slot
from treadle.workers.protocol.frames import CommandFrame
from treadle.workers.protocol.images import ImageSpan
from treadle.workers.protocol.requests import EngineRequest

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


def test_a_frame_carries_an_image_once_for_all_its_choices():
    spans = tuple(ImageSpan(start, 1, 1, bytes([start]), bytes([start]) * 10_000) for start in (1, 2))
    frame = CommandFrame(tuple(EngineRequest(id, (0,) * 4, 1, choice=id, images=spans) for id in range(8)))
    assert len(frame.pack()) < 40_000 and CommandFrame.unpack(frame.pack()) == frame


def test_a_stream_of_newcomers_does_not_keep_a_second_image_from_the_tower():
    def encode(span):
        yield 0
        return np.zeros(1, np.float32)

    def slot_with(number, image_count):
        spans = tuple(ImageSpan(start, 1, 1, bytes([number, start]), b"") for start in range(image_count))
        return Slot(number, (Sequence([0] * 9, b"", images=spans),))

    encoder = ImageEncoder(SimpleNamespace(encode=encode), SimpleNamespace(busy_tokens=2, batch_tokens=2), 1)
    old = slot_with(0, 2)
    encoder.advance([old])
    old.sequences[0].computed_tokens = 1
    for number in (1, 2):
        encoder.advance([old, slot_with(number, 1)])
    assert 1 in old.sequences[0].image_embeddings
