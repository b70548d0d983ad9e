"""Steps that make a GPU take all that it will ever need, before any user is there to see it fail."""

from itertools import cycle, islice

import numpy as np

from treadle.kernels.backend import pages_for
from treadle.kernels.cuda.program import MAX_GRAPH_ROWS
from treadle.workers.config.worker_config import WorkerSizes
from treadle.workers.engine.sequences import Move
from treadle.workers.models.transformer import Transformer


def warm_up(model: Transformer, sizes: WorkerSizes) -> None:
    """Run the largest step, and then one of each size that has a graph, which captures it.

    Layers on the CPU are left out: they would prove nothing, and could take minutes. What this leaves in the pages
    is never read, since a sequence attends only to what it has written.
    """
    sequences = model.batch.sequences.capacity
    prompts, spare = [], sizes.batch_tokens
    for _ in range(sequences):
        prompts.append(min(1 + spare, sizes.request_tokens))
        spare -= prompts[-1] - 1
    _step(model, sizes, prompts, sizes.request_tokens - prompts[-1], sequences)
    for rows in _buckets(model.batch.rows.capacity):
        for outputs in (0, *_buckets(sequences)):
            lengths = [1] * max(outputs, 1)
            for _ in range(len(lengths), rows):
                if lengths[-1] < sizes.request_tokens:
                    lengths[-1] += 1
                elif len(lengths) < sequences:
                    lengths.append(1)
            if outputs <= rows:
                _step(model, sizes, lengths, 0, outputs)
        if sizes.context_shift and rows <= sizes.request_tokens:
            pages = list(range(pages_for(rows)))
            model.move(Move(pages, pages, 0, list(range(rows))))

    if model.backend.device != "cpu":  # what embeddings and a prompt's logprobs add to a step
        for outputs in _buckets(sequences):
            model.score([0] * outputs)

    # These load the sampler's two modules.
    first = np.zeros(1, np.int32)
    model.backend.top_k(model.logits, first, 1)
    model.backend.pick(model.logits, first, first)


def _buckets(capacity: int) -> list[int]:
    """The fewest rows that use each graph."""
    return [
        count for count in (1, *(1 + (8 << power) for power in range(16))) if count <= min(capacity, MAX_GRAPH_ROWS)
    ]


def _step(model: Transformer, sizes: WorkerSizes, lengths: list[int], last_position: int, outputs: int) -> None:
    """A sequence of each length, the first `outputs` with logits. All start at position 0, but the last."""
    pages = cycle(range(sizes.pages))
    model.batch.clear()
    for index, length in enumerate(lengths):
        position = last_position if index == len(lengths) - 1 else 0
        model.batch.add([0] * length, position, list(islice(pages, pages_for(position + length))), index < outputs)
    for segment in model.segments:
        if segment.backend.device != "cpu":
            segment.run()
            segment.backend.read(segment.residual)  # waits, so that a failure shows here
