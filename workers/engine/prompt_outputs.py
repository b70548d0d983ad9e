"""What a request wants of its prompt's own rows: their logprobs, an embedding, or only news of how far it has come.

Each row is read once and in order of position, so chunking, the cache and preemption cannot change a bit of it.
"""

from collections.abc import Iterator, Mapping
from math import ceil
from time import perf_counter
from typing import NamedTuple

import numpy as np

from treadle.kernels.backend import Floats, Ints
from treadle.workers.engine.scheduler import Chunk
from treadle.workers.engine.sequences import Slot
from treadle.workers.models.transformer import Transformer
from treadle.workers.protocol.events import GenerationEvent, PromptProgress, TokenLogprobs
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.sampling.logprobs import read_logprobs


class PromptOutputs:
    """One request's. It holds its slot back from cached pages for as long as it needs their rows."""

    def __init__(self, request: EngineRequest, slot: Slot, model: Transformer) -> None:
        self.request, self._slot, self._sequence = request, slot, slot.sequences[0]
        self.logprobs: list[TokenLogprobs] = []  # not yet reported
        self._sum = np.zeros(model.spec.hidden_size if request.pooling else 0)
        self._reported = request.resume_prompt_tokens
        self._arrived = perf_counter()
        length = len(request.prompt)
        if request.pooling == "mean":
            self._wanted, slot.token_cost = range(length), 2
            slot.writes_cache = False  # The next mean could not use these pages, and they would push out useful ones.
        elif request.pooling == "last":
            self._wanted = range(length - 1, length)
        elif request.scores_prompt:
            self._wanted, slot.token_cost = range(self._reported, length - 1), _scoring_cost(model)
        else:
            self._wanted = range(0)
        self._next = self._wanted.start
        self._advance(0)

    @property
    def is_done(self) -> bool:
        return self._sequence.computed >= len(self.request.prompt)

    @property
    def embedding(self) -> bytes:
        return (self._sum / len(self._wanted)).astype("<f4").tobytes() if self.request.pooling else b""

    def take(self, count: int) -> range:
        """The positions to read, of the `count` that were just computed."""
        end = self._sequence.computed
        taken = range(max(end - count, self._next), min(end, self._wanted.stop))
        self._advance(end)
        return taken

    def add(self, state: Floats) -> None:
        self._sum += state

    def report(self) -> GenerationEvent | None:
        """Nothing is said twice, though a preemption or a lost worker makes it be computed twice."""
        request, tokens = self.request, min(self._sequence.computed, len(self.request.prompt))
        if tokens <= self._reported:
            return None
        self._reported, logprobs, self.logprobs = tokens, tuple(self.logprobs), []
        if not (request.scores_prompt or request.reports_progress):
            return None
        cached_tokens = min(self._sequence.cached_tokens, tokens)
        return GenerationEvent(
            request.id, progress=PromptProgress(tokens, cached_tokens, perf_counter() - self._arrived, logprobs)
        )

    def _advance(self, computed: int) -> None:
        self._next = max(self._next, computed)
        self._sequence.first_unread = self._next if self._next < self._wanted.stop else None
        if self._sequence.first_unread is None:
            self._slot.token_cost = 1


class _Row(NamedTuple):
    batch_row: int
    reading: PromptOutputs
    position: int


def read_prompts(
    model: Transformer, chunks: list[Chunk], readings: Mapping[int, PromptOutputs]
) -> list[GenerationEvent]:
    """After the chunks are committed and their logits sampled, since it writes over those."""
    pooled: list[_Row] = []
    scored: list[_Row] = []
    active, end = [], 0
    for chunk in chunks:
        end += chunk.count
        if (reading := readings.get(chunk.slot.request_id)) and chunk.sequence is chunk.slot.sequences[0]:
            active.append(reading)
            rows = (_Row(end - chunk.sequence.computed + at, reading, at) for at in reading.take(chunk.count))
            (pooled if reading.request.pooling else scored).extend(rows)
    for some, indices in _in_calls(model, pooled):
        for row, state in zip(some, model.states(indices), strict=True):
            row.reading.add(state)
    for some, indices in _in_calls(model, scored):
        model.score(indices)
        _note_logprobs(model, some)
    return [event for reading in active if (event := reading.report())]


def _in_calls(model: Transformer, rows: list[_Row]) -> Iterator[tuple[list[_Row], Ints]]:
    most = model.batch.outputs.capacity
    for start in range(0, len(rows), most):
        some = rows[start : start + most]
        yield some, np.array([row.batch_row for row in some], np.int32)


def _note_logprobs(model: Transformer, rows: list[_Row]) -> None:
    indices = np.arange(len(rows), dtype=np.int32)
    following = np.array([row.reading.request.prompt[row.position + 1] for row in rows], np.int32)
    counts = [row.reading.request.logprobs or 0 for row in rows]
    for row, logprobs in zip(rows, read_logprobs(model.backend, model.logits, indices, following, counts), strict=True):
        row.reading.logprobs.append(logprobs)


def _scoring_cost(model: Transformer) -> int:
    """In plain prompt tokens, which skip the output matrix."""
    spec = model.spec
    inner_width = spec.inner_width * max(1, spec.traits.used_experts)
    layer = spec.hidden_size * (spec.qkv_width + spec.heads * spec.head_dim + 3 * inner_width)
    return 1 + ceil((spec.vocab_size * spec.hidden_size + layer) / (spec.layers * layer))
