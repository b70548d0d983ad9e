"""Turns a step's logits into tokens: guidance, masks and biases, then each row's chain, and the draw.

A row stays on the backend until its chain comes to a top-k, or to a stage that needs candidates. Then only those
leave. A row that comes to neither is drawn from where it lies.
"""

from collections.abc import Mapping
from math import inf, log

import numpy as np

from treadle.kernels.backend import MAX_CANDIDATES, Backend, Buffer, Floats, Ints
from treadle.kernels.cpu.backend import CpuBackend
from treadle.kernels.host.candidates import draw_candidates, sort_candidates
from treadle.kernels.host.history import EditList
from treadle.workers.protocol.events import TokenLogprobs
from treadle.workers.sampling import full_vocabulary as wide
from treadle.workers.sampling.full_vocabulary import WideRows, add_biases, floats, ints
from treadle.workers.sampling.logprobs import candidate_logprobs, read_logprobs
from treadle.workers.sampling.stages import STAGES, turns
from treadle.workers.sampling.state import Choice, SamplingState

_USUAL_CANDIDATES = 128  # rows that want more go apart, so that they do not widen everybody's

Batched = Mapping[int, SamplingState]  # by their index in the logits


class Sampler:
    def __init__(self, backend: Backend, logits: Buffer) -> None:
        self._backend, self._logits = backend, logits
        self._unedited = backend.buffer(logits.rows, logits.width)
        self._edit_list = EditList()
        self._fuser = backend if isinstance(backend, CpuBackend) else None

    def sample(self, rows: Batched) -> dict[int, Choice]:
        """Overwrites the logits. A guided row's negative follows it. One with no finite logit is left out."""
        backend, logits = self._backend, self._logits
        if guided := {index: row.settings.cfg_scale for index, row in rows.items() if row.is_guided}:
            backend.guide(logits, ints(guided), ints(guided) + 1, floats(guided.values()))
        if raw := [index for index, row in rows.items() if row.logprobs is not None and not row.post_sampling]:
            backend.copy_rows(self._unedited, logits, ints(raw))
        if masked := {index: row for index, row in rows.items() if row.is_masked}:
            allowed = np.full((len(masked), -(-logits.width // 32)), -1, np.int32)
            for row, bits in zip(masked.values(), allowed, strict=True):
                row.fill_mask(bits)
            backend.mask(logits, ints(masked), allowed)
        add_biases(backend, logits, list(rows), [row.biases for row in rows.values()])

        self._run_on_backend(rows)
        choices = self._draw(rows)
        reported = {index: rows[index] for index in raw if index in choices}
        for index, logprobs in self._logprobs(self._unedited, reported, choices).items():
            choices[index] = Choice(choices[index].token, logprobs, choices[index].state)
        return choices

    def _run_on_backend(self, batched: Batched) -> None:
        """Run the stages that come before each row leaves the backend."""
        ends = [row.fused_from if self._fuser else row.end_on_backend for row in batched.values()]
        if not any(ends):
            return
        indices, rows, places = ints(batched), list(batched.values()), [0] * len(batched)
        with np.errstate(all="ignore"):  # Dropped tokens are -inf, and what comes of them is never read.
            for name, due in turns(rows, places, ends):
                due_rows, due_places = [rows[index] for index in due], [places[index] for index in due]
                STAGES[name](WideRows(self._backend, self._logits, self._edit_list, indices[due], due_rows, due_places))
                for index, place in zip(due, due_places, strict=True):
                    places[index] = place

    def _draw(self, batched: Batched) -> dict[int, Choice]:
        whole: dict[int, SamplingState] = {}
        groups: dict[bool, dict[int, SamplingState]] = {}
        for index, row in batched.items():
            if row.end_on_backend == len(row.chain):
                whole[index] = row
            else:
                groups.setdefault(0 < _candidates_wanted(row) <= _USUAL_CANDIDATES, {})[index] = row
        choices = self._draw_wide(whole) if whole else {}
        for group in groups.values():
            choices |= self._sample_candidates(group)
        return choices

    def _sample_candidates(self, rows: Batched) -> dict[int, Choice]:
        k = max(_candidates_wanted(row) or MAX_CANDIDATES for row in rows.values())
        if self._fuser:
            tokens, logits = self._fuser.top_k(self._logits, ints(rows), k, [row.fused for row in rows.values()])
        else:
            tokens, logits = self._backend.top_k(self._logits, ints(rows), k)
        choices: dict[int, Choice] = {}
        for at, (index, row) in enumerate(rows.items()):
            if not _candidates_wanted(row) and logits[at, -1] > -inf:  # It has more survivors than were fetched.
                choices |= self._choose({index: row}, *self._whole_row(index))
                logits[at] = -inf
        return choices | self._choose(rows, tokens, logits)

    def _whole_row(self, index: int) -> tuple[Ints, Floats]:
        """All of a row's finite logits as candidates [1, survivors]."""
        logits = self._backend.read_row(self._logits, index)
        tokens = np.flatnonzero(logits > -inf).astype(np.int32)
        return sort_candidates(tokens[None], logits[tokens][None])

    def _choose(self, rows: Batched, tokens: Ints, logits: Floats) -> dict[int, Choice]:
        """Run the rest of each row's chain on its candidates [rows, k], and draw."""
        draws = [row.draw_from(row.fused_to if self._fuser else row.end_on_backend) for row in rows.values()]
        results = draw_candidates(draws, tokens, logits)
        choices = {}
        for at, ((index, row), (token, average)) in enumerate(zip(rows.items(), results, strict=True)):
            if token >= 0:
                count = row.logprobs or 0
                logprobs = candidate_logprobs(tokens[at], logits[at], token, count) if _reports_drawn(row) else None
                choices[index] = Choice(token, logprobs, average if row.chain[-1] == "adaptive_p" else None)
        return choices

    def _draw_wide(self, rows: Batched) -> dict[int, Choice]:
        tokens = self._backend.draw(self._logits, ints(rows), floats(map(SamplingState.uniform, rows.values())))
        choices = {index: Choice(token) for index, token in zip(rows, tokens.tolist(), strict=True) if token >= 0}
        measured = {
            index: rows[index] for index in choices if rows[index].post_sampling or rows[index].settings.mirostat
        }
        for index, logprobs in self._logprobs(self._logits, measured, choices).items():
            row, state = rows[index], None
            if row.settings.mirostat:
                surprise = -logprobs.logprob / log(2)
                state = wide.mirostat_mu(row) - row.settings.mirostat_eta * (surprise - row.settings.mirostat_tau)
            choices[index] = Choice(choices[index].token, logprobs if _reports_drawn(row) else None, state)
        return choices

    def _logprobs(self, logits: Buffer, rows: Batched, choices: Mapping[int, Choice]) -> dict[int, TokenLogprobs]:
        if not rows:
            return {}
        tokens, counts = ints(choices[index].token for index in rows), [row.logprobs or 0 for row in rows.values()]
        return dict(zip(rows, read_logprobs(self._backend, logits, ints(rows), tokens, counts), strict=True))


def _candidates_wanted(row: SamplingState) -> int:
    """How many the row needs where it leaves the backend, or 0 for all that survive."""
    stage = row.chain[row.end_on_backend]
    return 1 if stage == "greedy" else row.settings.top_k if stage == "top_k" else 0


def _reports_drawn(row: SamplingState) -> bool:
    return row.post_sampling and row.logprobs is not None
