"""A step between its launch and its finish, and the batch that it gives the model."""

from dataclasses import dataclass

from treadle.kernels.batch import ForwardBatch
from treadle.kernels.device_sampling import DeviceSamples
from treadle.workers.engine.request_state import RequestsByRow, RequestState
from treadle.workers.kv_cache.sequences import Chunk, Slot
from treadle.workers.sampling.state import SampledToken

Drafts = dict[Slot, list[int]]  # the draft tokens that are still to be verified
# What was sampled, by row of the logits: None where no token was allowed. A row whose mask is late is left out.
Choices = dict[int, SampledToken | None]


@dataclass(slots=True)
class Step:
    """A forward pass that was launched, with all that is needed to finish it."""

    ready: RequestsByRow  # the requests that get logits
    drafts: Drafts
    row_count: int  # of its batch
    device_samples: DeviceSamples | None = None  # unless the host samples from the model's own logits
    choices: Choices | None = None  # if the host had to sample before the finish


def fill_batch(
    batch: ForwardBatch, chunks: list[Chunk], drafts: Drafts, requests: dict[int, RequestState]
) -> RequestsByRow:
    """Put the chunks and their drafts in the batch, and return the requests that will get logits.

    A request's row of logits is followed by its negative prompt's row, or by a row for each of its draft tokens.
    """
    batch.clear()
    ready = {}
    next_row = 0
    for chunk in chunks:
        sequence = chunk.sequence
        start = sequence.computed_tokens
        draft = drafts.get(chunk.slot, [])
        logit_rows = (1 if chunk.is_last else 0) + len(draft)
        batch.add(
            sequence.tokens[start : start + chunk.token_count] + draft, start, sequence.tables[0].pages, logit_rows
        )
        if chunk.is_last and sequence is chunk.slot.sequences[0]:
            ready[next_row] = requests[chunk.slot.request_id]
        next_row += logit_rows
    return ready
