"""Steps that make a GPU take all that it will ever need, before any user is there to see it fail."""

from itertools import cycle, islice

import numpy as np

from treadle.kernels.backend import pages_for
from treadle.workers.config import Sizes
from treadle.workers.model.transformer import Transformer


def warm_up(model: Transformer, sizes: Sizes) -> None:
    """Run the largest step, and then each size of decoding step, which captures its graph.

    Layers on the CPU are left out: they would prove nothing, and could take minutes. What this leaves in the pages
    is never read, since a sequence attends only to what it has written.
    """
    sequences = model.batch.sequences.capacity
    prompts, spare = [], sizes.batch_tokens
    for _ in range(sequences):
        prompts.append(min(1 + spare, sizes.request_tokens))
        spare -= prompts[-1] - 1
    _step(model, sizes, prompts, sizes.request_tokens - prompts[-1])
    for count in sorted({min(1 << power, sequences) for power in range(sequences.bit_length() + 1)}):
        _step(model, sizes, [1] * count, 0)

    # These load the sampler's two modules.
    first = np.zeros(1, np.int32)
    model.backend.top_k(model.logits, first, 1)
    model.backend.pick(model.logits, first, first)


def _step(model: Transformer, sizes: Sizes, lengths: list[int], last_position: int) -> None:
    """A sequence of each length. All start at position 0, but the last."""
    pages = cycle(range(sizes.pages))
    model.batch.clear()
    for position, length in zip([0] * (len(lengths) - 1) + [last_position], lengths, strict=True):
        model.batch.add([0] * length, position, list(islice(pages, pages_for(position + length))), outputs=1)
    for segment in model.segments:
        if segment.backend.device != "cpu":
            segment.run()
            segment.backend.read(segment.residual)  # waits, so that a failure shows here
