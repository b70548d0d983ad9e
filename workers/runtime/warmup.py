"""The warm-up: dummy steps that make a GPU allocate all that it will ever need, before a user can see that fail."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from treadle.kernels.batch import pages_for
from treadle.workers.kv_cache.context_shift import KvMove
from treadle.workers.models.encoder import Encoder
from treadle.workers.models.sizes import MIN_LOGIT_ROWS, WorkerSizes
from treadle.workers.models.transformer import Transformer

MAX_FREE_ROWS = 32
_TIMED_STEPS = 3  # of each size


def warm_up(model: Transformer, sizes: WorkerSizes) -> None:
    """Run the largest step, and then a step of each size that gets a CUDA graph, to capture that graph.

    Backends with no `warm_up_rows` are left out: a CPU would prove nothing, and could take minutes. What this leaves
    in the KV pages is never read, since a sequence attends only to what it has written.
    """
    if model.lora:  # Steps with adapters have graphs of their own.
        model.use_adapters([])
        _warm_up_recording(model, sizes)
        model.use_adapters(None)
    _warm_up_recording(model, sizes)


def _warm_up_recording(model: Transformer, sizes: WorkerSizes) -> None:
    warm_up_rows = sorted({rows for backend in model.backends for rows in backend.warm_up_rows})
    if not warm_up_rows:
        return
    max_sequences = model.batch.sequences.capacity
    row_counts = [count for count in warm_up_rows if count <= model.batch.rows.capacity]
    output_counts = [count for count in warm_up_rows if count <= max_sequences]

    _run_largest_step(model, sizes)
    for rows in row_counts:
        for outputs in (0, *output_counts):
            if outputs <= rows:
                lengths = _sequence_lengths(rows, outputs, max_sequences, sizes.request_tokens)
                _run_step(model, sizes, lengths, outputs)
        if sizes.context_shift and rows <= sizes.request_tokens:
            pages = list(range(pages_for(rows)))
            for group in range(len(model.spec.paged_groups)):
                model.move_kv(KvMove(pages, pages, 0, source_positions=list(range(rows)), group=group))

    if model.backend.warm_up_rows and not model.spec.is_mtp_head:  # what embeddings and prompt logprobs add to a step
        for outputs in output_counts:
            model.compute_logits([0] * outputs)
    if not model.has_head:
        return

    # These load the two modules of GPU kernels that the sampler uses.
    zero = np.zeros(1, np.int32)
    model.backend.top_k(model.logits, zero, 1)
    model.backend.pick(model.logits, zero, zero)


def warm_up_draft(model: Transformer) -> None:
    """As `warm_up`, for a draft model or an MTP head. A head writes one position past its last row."""
    warm_up(model, replace(model.sizes, request_tokens=max(1, model.sizes.request_tokens - 1)))


def measure_free_rows(model: Transformer, sizes: WorkerSizes, clock: Callable[[], float] = time.perf_counter) -> float:
    """Time decode steps of one row and of a longest draft's rows, and return `Backend.free_rows` for this model.

    A step is taken to cost in proportion to its rows plus the free rows. The model must be warmed up.
    """

    def seconds_for(rows: int) -> float:
        start = clock()
        _run_step(model, sizes, [1] * rows, outputs=rows)
        return clock() - start

    timings = [(seconds_for(1), seconds_for(MIN_LOGIT_ROWS)) for _ in range(_TIMED_STEPS)]
    one_row_seconds, many_rows_seconds = map(min, zip(*timings, strict=True))
    row_seconds = (many_rows_seconds - one_row_seconds) / (MIN_LOGIT_ROWS - 1)
    if row_seconds <= 0:
        return MAX_FREE_ROWS
    return float(np.clip(one_row_seconds / row_seconds - 1, 1, MAX_FREE_ROWS))


def warm_up_encoder(model: Encoder) -> None:
    """As `warm_up`: run an encoder's largest step, and then a step of each size that gets a CUDA graph."""
    warm_up_rows = sorted({rows for backend in model.backends for rows in backend.warm_up_rows})
    if not warm_up_rows:
        return
    max_rows, max_inputs = model.batch.rows.capacity, model.batch.sequences.capacity
    shapes = [(rows, inputs) for rows in warm_up_rows for inputs in warm_up_rows]
    for rows, inputs in [(max_rows, max_inputs), *shapes]:
        if inputs <= min(rows, max_inputs) and rows <= max_rows:
            model.rehearse(_sequence_lengths(rows, inputs, max_inputs, model.sizes.request_tokens))


def _run_largest_step(model: Transformer, sizes: WorkerSizes) -> None:
    """Run a step with every sequence, all of the token budget, and a sequence that reaches the end of the context."""
    lengths = []
    spare_tokens = sizes.batch_tokens
    for _ in range(model.batch.sequences.capacity):
        length = min(1 + spare_tokens, sizes.request_tokens)
        lengths.append(length)
        spare_tokens -= length - 1
    _run_step(model, sizes, lengths, outputs=len(lengths), last_start=sizes.request_tokens - lengths[-1])


def _sequence_lengths(rows: int, outputs: int, max_sequences: int, max_length: int) -> list[int]:
    """Spread `rows` tokens over at least `outputs` sequences, as far as the limits allow."""
    lengths = [1] * max(outputs, 1)
    for _ in range(len(lengths), rows):
        if lengths[-1] < max_length:
            lengths[-1] += 1
        elif len(lengths) < max_sequences:
            lengths.append(1)
    return lengths


def _run_step(model: Transformer, sizes: WorkerSizes, lengths: list[int], outputs: int, last_start: int = 0) -> None:
    """Run a sequence of each length, the first `outputs` of them with logits.

    The last starts at position `last_start`, and the others at 0.
    """
    all_pages = cycle(range(min(map(sizes.group_pages, model.spec.paged_groups))))
    model.batch.clear()
    for index, length in enumerate(lengths):
        start = last_start if index == len(lengths) - 1 else 0
        end = start + length + (1 if model.spec.is_mtp_head else 0)
        pages = list(islice(all_pages, pages_for(min(end, model.sizes.request_tokens))))
        logit_rows = 1 if index < outputs else 0
        model.batch.add([0] * length, start, pages, logit_rows)
    model.rehearse()
