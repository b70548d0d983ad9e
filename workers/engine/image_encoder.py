"""Encodes the images that running prompts have reached, a few pieces beside each step, and remembers the results."""

from dataclasses import dataclass
from itertools import count

from treadle.kernels.tensors import Floats
from treadle.workers.kv_cache.sequences import Chunk, Slot
from treadle.workers.models.sizes import WorkerSizes
from treadle.workers.models.vision.inputs import SequenceImages
from treadle.workers.models.vision.spec import MAX_HELD_SPANS
from treadle.workers.models.vision.tower import Encoding, VisionTower
from treadle.workers.protocol.fair_cache import FairCache
from treadle.workers.protocol.images import ImageSpan


@dataclass(slots=True)
class _EncodingJob:
    """The span that the tower is working on."""

    slot: Slot
    span: ImageSpan
    encoding: Encoding
    next_cost: int = 0  # of the piece that it computes when it is resumed


class ImageEncoder:
    """Gives the running sequences the embeddings that they wait for. `token_cost` is a prompt token's multiply-adds.

    A span that the prefix cache covers is never reached, and so never encoded. But a prompt resumes only at the end of
    a page or at a checkpoint, which may lie within an image. So the latest embeddings are kept too.

    A slot holds the embeddings of only the span that it is in, and only `MAX_HELD_SPANS` slots hold any at once. So
    `VisionSpec.embedding_bytes` bounds their memory, however many slots there are.
    """

    def __init__(self, tower: VisionTower, sizes: WorkerSizes, token_cost: int) -> None:
        self.tower = tower
        self.encoded_tokens = 0
        # A step may also have a whole budget of prompt tokens, so beside streams the tower takes only half of one.
        self._busy_budget = token_cost * sizes.busy_tokens // 2
        self._idle_budget = token_cost * sizes.batch_tokens
        self._job: _EncodingJob | None = None
        self._turns = count(1)
        self._last_turns: dict[Slot, int] = {}  # when each running slot last had the tower, or else arrived
        # Like pages, embeddings are shared only within a tenant and a salt: a key is a root key and a span's digest.
        self._cache = FairCache[tuple[bytes, bytes], Floats](tower.spec.embedding_cache_bytes)

    def advance(self, running: list[Slot]) -> None:
        """Compute one step's worth of pieces, and at least one, if any running slot waits for an image."""
        with_images = [slot for slot in running if slot.sequences[0].images]
        for slot in self._last_turns:
            _drop_unneeded_embeddings(slot, is_running=slot in with_images)
        self._last_turns = {slot: self._last_turns.get(slot) or next(self._turns) for slot in with_images}
        job = self._job
        if job and (job.slot not in with_images or job.slot.sequences[0].awaited_image is not job.span):
            self._job = None
        self._serve_waiting(with_images)
        job = self._job
        if job is None:
            return
        budget = self._idle_budget if all(slot.is_prefilling for slot in running) else self._busy_budget
        try:
            while True:
                budget -= job.next_cost
                job.next_cost = next(job.encoding)
                if job.next_cost > budget:
                    return
        except StopIteration as end:
            self._finish(job, end.value)

    def _serve_waiting(self, slots: list[Slot]) -> None:
        """Give waiting slots cached embeddings, or else the tower if it is free. They take turns, a span at a time."""
        held_spans = sum(len(slot.sequences[0].image_embeddings) for slot in slots) + (1 if self._job else 0)
        for slot in sorted(slots, key=self._last_turns.__getitem__):
            if held_spans >= MAX_HELD_SPANS:
                return
            sequence = slot.sequences[0]
            span = sequence.awaited_image
            if span is None or (self._job and self._job.slot is slot):
                continue
            embeddings = self._cache.get(slot.tenant, (sequence.root_key, span.digest)) if slot.reads_cache else None
            if embeddings is not None:
                sequence.image_embeddings[span.start] = embeddings
            elif self._job is None:
                self._job = _EncodingJob(slot, span, self.tower.encode(span))
            else:
                continue
            self._last_turns[slot] = next(self._turns)
            held_spans += 1

    def _finish(self, job: _EncodingJob, embeddings: Floats) -> None:
        self._job = None
        self.encoded_tokens += job.span.token_count
        sequence = job.slot.sequences[0]
        sequence.image_embeddings[job.span.start] = embeddings
        if job.slot.writes_cache:
            self._cache.put(job.slot.tenant, (sequence.root_key, job.span.digest), embeddings, embeddings.nbytes)


def _drop_unneeded_embeddings(slot: Slot, is_running: bool) -> None:
    """Keep only those of the span that a running slot is in. A preemption may have set it back to before that span."""
    sequence = slot.sequences[0]
    for span in sequence.images if sequence.image_embeddings else ():
        if not (is_running and span.start <= sequence.computed_tokens < span.end):
            sequence.image_embeddings.pop(span.start, None)


def images_in(chunks: list[Chunk]) -> list[SequenceImages]:
    """Return the images of a step's sequences, for `Transformer.forward`."""
    return [
        SequenceImages(index, chunk.sequence.images, chunk.sequence.image_embeddings)
        for index, chunk in enumerate(chunks)
        if chunk.sequence.images
    ]
