"""A step between its launch and its finish, and the batch that it gives the model."""

from dataclasses import dataclass
from typing import NamedTuple

from treadle.kernels.batch import ForwardBatch
from treadle.kernels.device_sampling import DeviceSamples
from treadle.workers.engine.prompt_outputs import PromptRows
from treadle.workers.engine.request_state import RequestsByRow, RequestState
from treadle.workers.kv_cache.sequences import Chunk, Sequence, Slot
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
    launched_at: float
    decoding_streams: int = 0  # if it has nothing else, and so may have drafts
    ends_overlap: bool = False  # No step may be launched behind it, since drafts depend on its tokens.
    waited_seconds: float = 0  # from its launch until its prompts' outputs were read, if it has any
    device_samples: DeviceSamples | None = None  # unless the host samples from the model's own logits
    prompt_rows: PromptRows | None = None  # until they have been read
    choices: Choices | None = None  # if the host had to sample before the finish

    @property
    def unended(self) -> RequestsByRow:
        """Those of `ready` that have not ended since the launch."""
        return {row: state for row, state in self.ready.items() if not state.has_ended}


class StepTime(NamedTuple):
    """How long the device took over a step of this many rows."""

    rows: int
    seconds: float


def fill_batch(
    batch: ForwardBatch, chunks: list[Chunk], drafts: Drafts, requests: dict[int, RequestState]
) -> RequestsByRow:
    """Put the chunks and their drafts in the batch, and return the requests that will get logits.

    A request's row of logits is followed by its negative prompt's row, or by a row for each of its draft tokens.
    """
    tokens: list[int] = []
    lengths = []
    logit_rows = []
    ready = {}
    next_row = 0
    for chunk in chunks:
        sequence = chunk.sequence
        tokens += sequence.tokens[sequence.computed_tokens : sequence.computed_tokens + chunk.token_count]
        draft = drafts.get(chunk.slot, ())
        tokens += draft
        lengths.append(chunk.token_count + len(draft))
        logit_rows.append(1 + len(draft) if chunk.is_last else 0)
        if chunk.is_last and sequence is chunk.slot.sequences[0]:
            ready[next_row] = requests[chunk.slot.request_id]
        next_row += logit_rows[-1]
    sequences = [chunk.sequence for chunk in chunks]
    tables = [[sequence.tables[group].pages for sequence in sequences] for group in range(len(batch.page_tables))]
    batch.fill(tokens, lengths, [sequence.computed_tokens for sequence in sequences], logit_rows, tables)
    if sequences[0].states.targets:  # The model is recurrent.
        _fill_state_slots(batch, sequences)
    return ready


def _fill_state_slots(batch: ForwardBatch, sequences: list[Sequence]) -> None:
    rows = []
    targets = []
    for sequence, first_row in zip(sequences, batch.query_starts[: len(sequences)].tolist(), strict=True):
        for token_count, target in sequence.states.targets.items():
            rows.append(first_row + token_count - sequence.computed_tokens - 1)
            targets.append(target)
    batch.source_slots[: len(sequences)] = [sequence.states.current for sequence in sequences]
    batch.target_slots[rows] = targets
