"""Encodes the images that running prompts have reached, a few pieces beside each step, and remembers the results."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import count

from treadle.kernels.tensors import Floats
from treadle.workers.kv_cache.sequences import Chunk, Slot
from treadle.workers.models.sizes import IMAGE_CACHE_BYTES, WorkerSizes
from treadle.workers.models.vision.inputs import SequenceImages
from treadle.workers.models.vision.tower import Encoding, VisionTower
from treadle.workers.protocol.images import ImageSpan


@dataclass(slots=True)
class _Job:
    """The span that the tower is working on."""

    slot: Slot
    span: ImageSpan
    encoding: Encoding
    next_cost: int = 0  # of the piece that it computes when it is resumed


class ImageEncoder:
    """Gives the running sequences the embeddings that they wait for. `token_cost` is a prompt token's multiply-adds.

    A span that the prefix cache covers is never reached, and so never encoded. But a prompt resumes only at the end of
    a page or at a checkpoint, which may lie within an image. So the latest embeddings are kept too.
    """

    def __init__(self, tower: VisionTower, sizes: WorkerSizes, token_cost: int) -> None:
        self.tower = tower
        self.encoded_tokens = 0
        # A step may also have a whole budget of prompt tokens, so beside streams the tower takes only half of one.
        self._busy_budget = token_cost * sizes.busy_tokens // 2
        self._idle_budget = token_cost * sizes.batch_tokens
        self._job: _Job | None = None
        self._turns = count(1)
        self._last_turns: dict[Slot, int] = {}  # when each running slot last had the tower, or else arrived
        self._cache: OrderedDict[tuple[bytes, bytes], Floats] = OrderedDict()  # least recently used first
        self._cache_bytes = 0

    def advance(self, running: list[Slot]) -> None:
        """Compute one step's worth of pieces, and at least one, if any running slot waits for an image."""
        with_images = [slot for slot in running if slot.sequences[0].images]
        self._last_turns = {slot: self._last_turns.get(slot) or next(self._turns) for slot in with_images}
        for slot in with_images:
            self._update_embeddings(slot)
        job = self._job
        if job and (job.slot not in with_images or job.slot.sequences[0].awaited_image is not job.span):
            job = None
        self._job = job = job or self._start_job(with_images)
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

    def _update_embeddings(self, slot: Slot) -> None:
        """Drop the embeddings that a slot has passed, and give it the next that it needs if those are remembered."""
        sequence = slot.sequences[0]
        for span in sequence.images if sequence.image_embeddings else ():
            if span.end <= sequence.computed_tokens:
                sequence.image_embeddings.pop(span.start, None)
        while slot.reads_cache and (next_span := sequence.next_unencoded_image):
            key = sequence.root_key, next_span.digest
            if key not in self._cache:
                return
            self._cache.move_to_end(key)
            sequence.image_embeddings[next_span.start] = self._cache[key]

    def _start_job(self, slots: list[Slot]) -> _Job | None:
        """The waiting slots take turns, a span at a time."""
        for slot in sorted(slots, key=self._last_turns.__getitem__):
            if span := slot.sequences[0].awaited_image:
                self._last_turns[slot] = next(self._turns)
                return _Job(slot, span, self.tower.encode(span))
        return None

    def _finish(self, job: _Job, embeddings: Floats) -> None:
        self._job = None
        self.encoded_tokens += job.span.token_count
        sequence = job.slot.sequences[0]
        sequence.image_embeddings[job.span.start] = embeddings
        key = sequence.root_key, job.span.digest  # Like pages, they are shared only within a tenant and a salt.
        if job.slot.writes_cache and key not in self._cache:
            self._cache[key] = embeddings
            self._cache_bytes += embeddings.nbytes
            while self._cache_bytes > IMAGE_CACHE_BYTES and len(self._cache) > 1:
                self._cache_bytes -= self._cache.popitem(last=False)[1].nbytes


def images_in(chunks: list[Chunk]) -> list[SequenceImages]:
    """Return the images of a step's sequences, for `Transformer.forward`."""
    return [
        SequenceImages(index, chunk.sequence.images, chunk.sequence.image_embeddings)
        for index, chunk in enumerate(chunks)
        if chunk.sequence.images
    ]
