"""Outputs that come from a request's prompt: prompt logprobs, an embedding, and reports of prefill progress.

Each row is read once and in order of position, so chunking, the cache and preemption cannot change the result.
"""

from collections.abc import Container, Iterator, Mapping
from math import ceil
from time import perf_counter
from typing import NamedTuple

import numpy as np

from treadle.kernels.tensors import Floats, Ints
from treadle.workers.kv_cache.sequences import Chunk, Slot
from treadle.workers.models.spec import ModelSpec
from treadle.workers.models.transformer import Transformer
from treadle.workers.protocol.events import GenerationEvent, PromptProgress, TokenLogprobs
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.sampling.logprobs import read_logprobs

MEAN_POOLING_TOKEN_COST = 2  # what a mean-pooled token takes of a step's token budget; a plain prompt token takes 1


class PromptOutputs:
    """Collects a request's prompt logprobs and embedding.

    Its slot skips the prefix cache until the rows that these outputs need are computed, and pays more of a step's token
    budget for each of those rows.
    """

    def __init__(self, request: EngineRequest, slot: Slot, model: Transformer) -> None:
        self.request = request
        self.unreported_logprobs: list[TokenLogprobs] = []
        self._slot = slot
        self._sequence = slot.sequences[0]
        self._hidden_state_sum = np.zeros(model.spec.hidden_size if request.pooling else 0)
        self._hidden_states: list[bytes] = []  # for the pooling "none"
        self._yes_no_weights = model.yes_no_weights
        self._reported_tokens = request.resume_prompt_tokens
        self._read_tokens = 0  # how far the steps whose rows were read have come
        self._arrived_at = perf_counter()

        prompt_tokens = len(request.prompt)
        if request.pooling in ("mean", "none"):
            self._needed_positions = range(prompt_tokens)
            slot.token_cost = MEAN_POOLING_TOKEN_COST
            slot.writes_cache = False  # It never reads the cache, and these pages would evict useful ones.
        elif request.pooling in ("last", "rank"):
            self._needed_positions = range(prompt_tokens - 1, prompt_tokens)
        elif request.scores_prompt:
            self._needed_positions = range(max(self._reported_tokens, request.unscored_tokens - 1), prompt_tokens - 1)
            slot.token_cost = _scoring_token_cost(model.spec)
        else:
            self._needed_positions = range(0)
        self._next_position = self._needed_positions.start
        self._advance_to(0)

    @property
    def is_done(self) -> bool:
        """Whether the whole prompt is computed, and its rows have been read."""
        return self._read_tokens >= len(self.request.prompt)

    @property
    def embedding(self) -> bytes:
        """The pooled hidden state as little-endian float32, or nothing if the request asks for none."""
        if not self.request.pooling:
            return b""
        if self.request.pooling == "none":
            return b"".join(self._hidden_states)
        mean = self._hidden_state_sum / len(self._needed_positions)
        if self.request.pooling == "rank":  # The sigmoid of this one logit is the softmax's share for "yes".
            yes_logit, no_logit = (self._yes_no_weights.reshape(2, -1) * mean).sum(axis=1)
            return np.array(yes_logit - no_logit, "<f4").tobytes()
        return mean.astype("<f4").tobytes()

    def take_positions(self, chunk_tokens: int) -> range:
        """Return the needed positions among the `chunk_tokens` just computed. No position is returned twice."""
        end = self._sequence.computed_tokens
        positions = range(max(end - chunk_tokens, self._next_position), min(end, self._needed_positions.stop))
        self._advance_to(end)
        return positions

    def add_hidden_state(self, hidden_state: Floats) -> None:
        """Add one position's hidden state, [hidden_size], to the embedding."""
        self._hidden_state_sum += hidden_state
        if self.request.pooling == "none":
            self._hidden_states.append(hidden_state.astype("<f4").tobytes())

    def report(self, computed_tokens: int) -> GenerationEvent | None:
        """Return the progress since the last report, if there is any and the request wants it.

        Nothing is reported twice, even if a preemption or a lost worker has the prompt computed twice.
        """
        request = self.request
        self._read_tokens = computed_tokens
        done_tokens = min(computed_tokens, len(request.prompt))
        if done_tokens <= self._reported_tokens:
            return None
        self._reported_tokens = done_tokens
        logprobs = tuple(self.unreported_logprobs)
        self.unreported_logprobs = []
        if not (request.scores_prompt or request.reports_progress):
            return None
        cached_tokens = min(self._sequence.cached_tokens, done_tokens)
        seconds = perf_counter() - self._arrived_at
        return GenerationEvent(request.id, progress=PromptProgress(done_tokens, cached_tokens, seconds, logprobs))

    def _advance_to(self, position: int) -> None:
        """Tell the scheduler which position is needed next. Once none is needed, the slot is scheduled as usual."""
        self._next_position = max(self._next_position, position)
        if self._next_position < self._needed_positions.stop:
            self._sequence.first_needed_position = self._next_position
        else:
            self._sequence.first_needed_position = None
            self._slot.token_cost = 1


class _PromptRow(NamedTuple):
    """A row of a step that some request needs."""

    batch_row: int
    position: int  # in the prompt
    outputs: PromptOutputs


class PromptRows:
    """The rows of one step that requests need. Make it once the step's chunks are committed."""

    def __init__(self, chunks: list[Chunk], outputs_by_request: Mapping[int, PromptOutputs]) -> None:
        self._rows: list[_PromptRow] = []
        self._computed_tokens: dict[PromptOutputs, int] = {}  # after this step, for each prompt that is in it
        end_row = 0
        for chunk in chunks:
            end_row += chunk.token_count
            outputs = outputs_by_request.get(chunk.slot.request_id)
            if outputs is None or chunk.sequence is not chunk.slot.sequences[0]:
                continue
            self._computed_tokens[outputs] = chunk.sequence.computed_tokens
            row_offset = end_row - chunk.sequence.computed_tokens
            self._rows += (
                _PromptRow(row_offset + position, position, outputs)
                for position in outputs.take_positions(chunk.token_count)
            )

    @property
    def batch_rows(self) -> list[int]:
        """In rising order."""
        return [row.batch_row for row in self._rows]

    def read(self, model: Transformer, wanted: Container[PromptOutputs]) -> list[GenerationEvent]:
        """Read the rows of the requests that have not ended meanwhile, and return their reports of progress.

        The step must be the model's last forward pass, and its logits sampled or kept, since this overwrites them.
        """
        rows = [row for row in self._rows if row.outputs in wanted]
        group_size = model.batch.outputs.capacity
        for group in _in_groups([row for row in rows if row.outputs.request.pooling], group_size):
            for row, hidden_state in zip(group, model.hidden_states(_batch_rows(group)), strict=True):
                row.outputs.add_hidden_state(hidden_state)
        for group in _in_groups([row for row in rows if not row.outputs.request.pooling], group_size):
            _collect_logprobs(model, group)
        reports = (outputs.report(tokens) for outputs, tokens in self._computed_tokens.items() if outputs in wanted)
        return [event for event in reports if event]


def _in_groups(rows: list[_PromptRow], group_size: int) -> Iterator[list[_PromptRow]]:
    for start in range(0, len(rows), group_size):
        yield rows[start : start + group_size]


def _batch_rows(rows: list[_PromptRow]) -> Ints:
    return np.array([row.batch_row for row in rows], np.int32)


def _collect_logprobs(model: Transformer, rows: list[_PromptRow]) -> None:
    """Compute the rows' logits, and give each request the logprob of the prompt token that follows its row."""
    model.compute_logits(_batch_rows(rows))
    logit_rows = np.arange(len(rows), dtype=np.int32)
    next_tokens = np.array([row.outputs.request.prompt[row.position + 1] for row in rows], np.int32)
    top_counts = [row.outputs.request.logprobs or 0 for row in rows]
    all_logprobs = read_logprobs(model.backend, model.logits, logit_rows, next_tokens, top_counts)
    for row, logprobs in zip(rows, all_logprobs, strict=True):
        row.outputs.unreported_logprobs.append(logprobs)


def _scoring_token_cost(spec: ModelSpec) -> int:
    """Return how many plain prompt tokens cost as much as one with logprobs. Plain tokens skip the output matrix."""
    layer_parameters = spec.layers[-1].active_parameters
    extra_parameters = spec.vocab_size * spec.hidden_size + layer_parameters  # The last layer runs again too.
    return 1 + ceil(extra_parameters / spec.active_parameters)
