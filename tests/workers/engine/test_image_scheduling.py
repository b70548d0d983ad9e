"""Steps for prompts whose images must each be computed whole, in integers alone."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from treadle.kernels.batch import PAGE_TOKENS, pages_for
from treadle.workers.engine.image_encoder import ImageEncoder
from treadle.workers.engine.scheduler import Scheduler
from treadle.workers.kv_cache.manager import KvCacheManager
from treadle.workers.kv_cache.paged_group import running_window_pages
from treadle.workers.kv_cache.sequences import Sequence, Slot
from treadle.workers.models.vision.spec import MAX_HELD_SPANS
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


def step(scheduler, may_preempt=True):
    chunks = scheduler.schedule(may_preempt)
    scheduler.cache.commit(chunks)
    for chunk in chunks:
        if chunk.is_last:
            chunk.sequence.tokens.append(0)
    return chunks


@pytest.mark.parametrize("has_steps_in_flight", [False, True])
@pytest.mark.parametrize(("image_tenant", "losers"), [("new", {"heavy"}), ("heavy", set())])
def test_an_image_takes_pages_from_streams_only_of_a_tenant_that_holds_more(image_tenant, losers, has_steps_in_flight):
    cache = KvCacheManager(4000, [(WINDOW_TOKENS, 5 * running_window_pages(WINDOW_TOKENS))])
    scheduler = Scheduler(cache, 8, BUDGET_TOKENS, BUDGET_TOKENS, has_whole_spans=True)
    for number, tenant in enumerate(["heavy"] * 3 + ["light"]):
        scheduler.add(Slot(number, (Sequence([number] * 40, b""),), tenant=tenant))
    for _ in range(10):
        step(scheduler)
    span_tokens = (scheduler.cache.groups[1].pool.available_pages + 1) * PAGE_TOKENS
    span = ImageSpan(0, 1, span_tokens, b"", b"")
    sequence = Sequence([9] * (span.end + 2), b"", images=(span,), image_embeddings={0: np.zeros(0)})
    scheduler.add(Slot(9, (sequence,), tenant=image_tenant))

    preempted = set()
    chunks = True
    for _ in range(4):
        chunks = step(scheduler, may_preempt=not (has_steps_in_flight and chunks))
        preempted |= {slot.tenant for slot in scheduler.waiting}
    assert preempted == losers
    assert (max(sequence.computed_tokens, sequence.peak_computed_tokens) >= span.end) == bool(losers)


def new_encoder(cache_bytes=1000):
    """Its tower takes one step for a span, whose embeddings have 100 bytes."""

    def encode(span):
        yield 0
        return np.zeros(25, np.float32)

    tower = SimpleNamespace(encode=encode, spec=SimpleNamespace(embedding_cache_bytes=cache_bytes))
    return ImageEncoder(tower, SimpleNamespace(busy_tokens=2, batch_tokens=2), 1)


def slot_with(number, image_count, tenant=""):
    spans = tuple(ImageSpan(start, 1, 1, bytes([number, start]), b"") for start in range(image_count))
    return Slot(number, (Sequence([0] * 9, b"", images=spans),), tenant=tenant)


def test_a_stream_of_newcomers_does_not_keep_a_second_image_from_the_tower():
    encoder = new_encoder()
    old = slot_with(0, 2)
    encoder.advance([old])
    old.sequences[0].computed_tokens = 1
    for number in (1, 2):
        encoder.advance([old, slot_with(number, 1)])
    assert 1 in old.sequences[0].image_embeddings


def test_slots_hold_no_more_embeddings_than_were_planned_and_all_get_theirs_through_preemptions():
    rng, encoder = random.Random(0), new_encoder()
    slots = [slot_with(number % 3, 5) for number in range(8)]
    for _ in range(1000):
        slots = [slot for slot in slots if slot.sequences[0].computed_tokens < 5]
        running = [slot for slot in slots if rng.random() < 0.95]
        encoder.advance(running)
        assert sum(len(slot.sequences[0].image_embeddings) for slot in slots) <= MAX_HELD_SPANS
        for slot in slots:
            sequence = slot.sequences[0]
            assert slot in running or not sequence.image_embeddings
            if slot not in running or rng.random() < 0.01:  # It is preempted, and perhaps admitted in the same step.
                sequence.computed_tokens = max(0, sequence.computed_tokens - 1)
            elif sequence.computed_tokens in sequence.image_embeddings and rng.random() < 0.8:
                sequence.computed_tokens += 1
    assert not slots


def test_a_tenant_with_many_images_does_not_push_out_anothers_embeddings():
    encoder = new_encoder(cache_bytes=400)
    encoder.advance([slot_with(0, 1, "light")])
    for number in range(1, 20):
        encoder.advance([slot_with(number, 1, "heavy")])
    encoder.advance([slot_with(0, 1, "light")])
    assert encoder.encoded_tokens == 20
    encoder.advance([slot_with(1, 1, "heavy")])
    assert encoder.encoded_tokens == 21
