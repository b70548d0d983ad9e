"""Turns a step's logits into tokens: guidance, masks and biases, then each row's chain, and the draw.

A row stays on the backend until its chain comes to a top-k, or to a stage that runs only on candidates. Then only the
candidates come to the host. A row that comes to neither is drawn from on the backend, over the full vocabulary.
"""

from collections.abc import Mapping
from math import inf

import numpy as np

from treadle.kernels.host.candidates import draw_candidates, sort_candidates
from treadle.kernels.host.history import PenaltyEditBuffer
from treadle.kernels.sampling import MAX_CANDIDATES, SamplingBackend, mask_words
from treadle.kernels.tensors import DeviceBuffer, Floats, Ints
from treadle.workers.protocol.events import TokenLogprobs
from treadle.workers.sampling.full_vocabulary import FullVocabularyRows, add_biases, float32_array, int32_array
from treadle.workers.sampling.logprobs import candidate_logprobs, read_logprobs
from treadle.workers.sampling.stages import STAGES
from treadle.workers.sampling.state import SampledToken, SamplingState

# Rows that need more candidates than this get a top-k of their own, so that they do not raise everybody's k.
_USUAL_CANDIDATES = 128

StatesByRow = Mapping[int, SamplingState]  # by their row of the logits


class Sampler:
    """Samples step after step, from buffers of the same shape as `logits`."""

    def __init__(self, backend: SamplingBackend, logits: DeviceBuffer) -> None:
        self._backend = backend
        self._fused_top_k = backend.fused_top_k
        self._logits = logits  # the buffer of the current call
        self._raw_logits = backend.buffer(logits.rows, logits.width)  # copies, for logprobs from before the chain
        self._edit_buffer = PenaltyEditBuffer()

    def sample(self, logits: DeviceBuffer, states: StatesByRow) -> dict[int, SampledToken]:
        """Draw a token for each of these rows, and overwrite their logits. A row with no finite logit is left out.

        The logits of a guided request's negative prompt are in the row after its own.
        """
        self._logits = logits
        self._apply_guidance(states)
        raw_rows = [row for row, state in states.items() if state.wants_raw_logprobs]
        if raw_rows:
            self._backend.copy_rows(self._raw_logits, self._logits, int32_array(raw_rows))
        self._apply_masks(states)
        masked_rows = [row for row, state in states.items() if state.wants_masked_logprobs]
        if masked_rows:
            self._backend.copy_rows(self._raw_logits, self._logits, int32_array(masked_rows))
        add_biases(self._backend, self._logits, list(states), [state.logit_biases for state in states.values()])

        self._run_full_vocabulary_stages(states)
        sampled = self._draw(states)

        if reporting := {row: states[row] for row in raw_rows + masked_rows if row in sampled}:
            sampled |= self.add_logprobs(self._raw_logits, reporting, sampled)
        return sampled

    def add_logprobs(
        self, raw_logits: DeviceBuffer, states: StatesByRow, sampled: Mapping[int, SampledToken]
    ) -> dict[int, SampledToken]:
        """Return these rows' sampled tokens with their logprobs, from logits that no sampler has touched."""
        all_logprobs = self._read_logprobs(raw_logits, states, sampled)
        return {row: sampled[row]._replace(logprobs=logprobs) for row, logprobs in all_logprobs.items()}

    def _apply_guidance(self, states: StatesByRow) -> None:
        scales = {row: state.params.cfg_scale for row, state in states.items() if state.is_guided}
        if scales:
            rows = int32_array(scales)
            self._backend.guide(self._logits, rows, rows + 1, float32_array(scales.values()))

    def _apply_masks(self, states: StatesByRow) -> None:
        masked = {row: state for row, state in states.items() if state.is_masked}
        if not masked:
            return
        allowed = np.full((len(masked), mask_words(self._logits.width)), -1, np.int32)
        for state, bits in zip(masked.values(), allowed, strict=True):
            state.fill_mask(bits)
        self._backend.mask(self._logits, int32_array(masked), allowed)

    def _run_full_vocabulary_stages(self, states_by_row: StatesByRow) -> None:
        """Run the stages that come before each row leaves the backend, each for all the rows that wait for it.

        Stages run in the order of `STAGES`, so rows whose chains differ only by what is switched off stay together.
        """
        states = list(states_by_row.values())
        if self._fused_top_k:
            ends = [state.chain.fused_from for state in states]
        else:
            ends = [state.chain.candidates_from for state in states]
        if not any(ends):
            return
        rows = int32_array(states_by_row)
        positions = [0] * len(states)
        waiting: dict[str, list[int]] = {}  # for each stage, indices into `states`
        advanced = list(range(len(states)))
        while True:
            for index in advanced:
                if positions[index] < ends[index]:
                    waiting.setdefault(states[index].chain.stages[positions[index]], []).append(index)
            if not waiting:
                return
            name = next(name for name in STAGES if name in waiting)
            advanced = sorted(waiting.pop(name))
            group = FullVocabularyRows(
                self._backend,
                self._logits,
                self._edit_buffer,
                indices=rows[advanced],
                states=[states[index] for index in advanced],
                positions=[positions[index] for index in advanced],
            )
            run_stage = STAGES[name].on_full_vocabulary
            assert run_stage
            with np.errstate(all="ignore"):  # Dropped tokens are -inf, and what comes of them is never read.
                run_stage(group)
            for index, position in zip(advanced, group.positions, strict=True):
                positions[index] = position + 1

    def _draw(self, states: StatesByRow) -> dict[int, SampledToken]:
        """Finish each row's chain and draw its token, on the backend or from candidates."""
        on_backend: dict[int, SamplingState] = {}
        few_candidates: dict[int, SamplingState] = {}
        many_candidates: dict[int, SamplingState] = {}
        for row, state in states.items():
            if not state.chain.leaves_backend:
                on_backend[row] = state
            elif 0 < state.chain.num_candidates <= _USUAL_CANDIDATES:
                few_candidates[row] = state
            else:
                many_candidates[row] = state
        sampled = self._draw_from_full_vocabulary(on_backend) if on_backend else {}
        for group in (few_candidates, many_candidates):
            if group:
                sampled |= self._sample_candidates(group)
        return sampled

    def _sample_candidates(self, states: StatesByRow) -> dict[int, SampledToken]:
        """Fetch these rows' candidates with one top-k, and draw from them."""
        k = max(state.chain.num_candidates or MAX_CANDIDATES for state in states.values())
        rows = int32_array(states)
        if self._fused_top_k:
            histories = [state.fused_history for state in states.values()]
            tokens, logits = self._fused_top_k(self._logits, rows, k, histories)
        else:
            tokens, logits = self._backend.top_k(self._logits, rows, k)
        sampled: dict[int, SampledToken] = {}
        for index, (row, state) in enumerate(states.items()):
            needs_all_survivors = state.chain.num_candidates == 0
            if needs_all_survivors and logits[index, -1] > -inf:  # The row may have more tokens than were fetched.
                sampled |= self._draw_from_candidates({row: state}, *self._read_survivors(row))
                logits[index] = -inf  # so that the draw below leaves it out
        return sampled | self._draw_from_candidates(states, tokens, logits)

    def _read_survivors(self, row: int) -> tuple[Ints, Floats]:
        """All of a row's tokens that have a finite logit, as candidates [1, survivors]."""
        row_logits = self._backend.read_row(self._logits, row)
        tokens = np.flatnonzero(row_logits > -inf).astype(np.int32)
        logits = row_logits[tokens]
        sort_candidates(tokens, logits)
        return tokens[None], logits[None]

    def _draw_from_candidates(self, states: StatesByRow, tokens: Ints, logits: Floats) -> dict[int, SampledToken]:
        """Run the rest of each row's chain on its candidates [rows, k], and draw."""
        if self._fused_top_k:
            draws = [state.candidate_draw(state.chain.fused_until) for state in states.values()]
        else:
            draws = [state.candidate_draw(state.chain.candidates_from) for state in states.values()]
        results = draw_candidates(draws, tokens, logits)
        sampled = {}
        for index, (row, state) in enumerate(states.items()):
            token, adaptive_average, _ = results[index]
            if token < 0:
                continue
            logprobs = None
            if state.wants_processed_logprobs:
                logprobs = candidate_logprobs(tokens[index], logits[index], token, state.num_top_logprobs)
            is_adaptive = state.chain.stages[-1] == "adaptive_p"
            sampled[row] = SampledToken(token, logprobs, adaptive_average if is_adaptive else None)
        return sampled

    def _draw_from_full_vocabulary(self, states: StatesByRow) -> dict[int, SampledToken]:
        uniforms = float32_array(map(SamplingState.uniform, states.values()))
        tokens = self._backend.draw(self._logits, int32_array(states), uniforms).tolist()
        sampled = {row: SampledToken(token) for row, token in zip(states, tokens, strict=True) if token >= 0}
        needing_logprobs = {
            row: states[row] for row in sampled if states[row].wants_processed_logprobs or states[row].params.mirostat
        }
        for row, logprobs in self._read_logprobs(self._logits, needing_logprobs, sampled).items():
            state = states[row]
            mu = state.mirostat_mu_after(logprobs.logprob) if state.params.mirostat else None
            sampled[row] = SampledToken(sampled[row].token, logprobs if state.wants_processed_logprobs else None, mu)
        return sampled

    def _read_logprobs(
        self, logits: DeviceBuffer, states: StatesByRow, sampled: Mapping[int, SampledToken]
    ) -> dict[int, TokenLogprobs]:
        """The logprobs of these rows' sampled tokens and their alternatives, by row."""
        if not states:
            return {}
        tokens = int32_array(sampled[row].token for row in states)
        counts = [state.num_top_logprobs for state in states.values()]
        logprobs = read_logprobs(self._backend, logits, int32_array(states), tokens, counts)
        return dict(zip(states, logprobs, strict=True))
