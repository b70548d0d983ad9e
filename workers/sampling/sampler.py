"""Turns a step's logits into tokens. Only the backend ever looks at a whole row."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from treadle.kernels.backend import Backend, Buffer, Ints
from treadle.workers.protocol import Logprobs
from treadle.workers.sampling.chain import Candidates, choose
from treadle.workers.sampling.penalties import Edits
from treadle.workers.sampling.row import Row

_USUAL_CANDIDATES = 128  # rows that want more go apart, so that they do not widen everybody's

Batched = Mapping[int, Row]  # by their index in the logits


@dataclass(frozen=True, slots=True)
class Choice:
    token: int
    logprobs: Logprobs | None


class Sampler:
    """The order is logit bias, top-k, penalties, DRY, top-p, min-p, temperature and the draw."""

    def __init__(self, backend: Backend, logits: Buffer) -> None:
        self._backend, self._logits = backend, logits
        self._unedited = backend.buffer(logits.rows, logits.width)

    def sample(self, rows: Batched) -> dict[int, Choice]:
        """Overwrites the logits. A row with no finite logit to choose from is left out of the result."""
        reported = {index: row for index, row in rows.items() if row.logprobs is not None}
        if reported:
            self._backend.copy_rows(self._unedited, self._logits, _ints(reported))
        self._edit({index: row.bias for index, row in rows.items() if row.bias})

        tokens: dict[int, int] = {}
        groups: dict[tuple[bool, bool], dict[int, Row]] = {}
        for index, row in rows.items():
            groups.setdefault((row.is_wide, not row.is_wide and row.top_k > _USUAL_CANDIDATES), {})[index] = row
        for (is_wide, _), group in groups.items():
            tokens |= self._sample_wide(group) if is_wide else self._sample_narrow(group)

        logprobs = self._logprobs({index: row for index, row in reported.items() if index in tokens}, tokens)
        return {index: Choice(token, logprobs.get(index)) for index, token in tokens.items()}

    def _sample_narrow(self, rows: Batched) -> dict[int, int]:
        indices = _ints(rows)
        tokens, logits = self._backend.top_k(self._logits, indices, max(row.top_k for row in rows.values()))
        if not (sound := np.isfinite(logits[:, 0])).all():
            indices, tokens, logits = indices[sound], tokens[sound], logits[sound]
        kept = indices.tolist()
        chosen = choose(Candidates([rows[index] for index in kept], tokens, logits)).tolist() if kept else []
        return dict(zip(kept, chosen, strict=True))

    def _sample_wide(self, rows: Batched) -> dict[int, int]:
        """The same chain where too many tokens pass top-k to bring out: each stage is done on the backend."""
        self._cut({index: (row.top_k, 1.0, 0.0) for index, row in rows.items() if row.top_k})
        self._edit({index: row.penalties.edits() for index, row in rows.items() if row.penalties})
        self._edit({index: Edits.adding(row.dry.biases()) for index, row in rows.items() if row.dry})

        chosen: dict[int, int] = {}
        if greedy := [index for index, row in rows.items() if row.is_greedy]:
            tokens, logits = self._backend.top_k(self._logits, _ints(greedy), 1)
            chosen |= zip(greedy, np.where(np.isfinite(logits), tokens, -1)[:, 0].tolist(), strict=True)
        if drawn := {index: row for index, row in rows.items() if not row.is_greedy}:
            self._cut({index: (0, row.settings.top_p, row.settings.min_p) for index, row in drawn.items()})
            temperatures = np.array([row.temperature for row in drawn.values()], np.float32)
            uniforms = np.array([row.uniform() for row in drawn.values()], np.float32)
            tokens = self._backend.draw(self._logits, _ints(drawn), temperatures, uniforms)
            chosen |= zip(drawn, tokens.tolist(), strict=True)
        return {index: token for index, token in chosen.items() if token >= 0}

    def _edit(self, edits: Mapping[int, Edits]) -> None:
        if edits:
            self._backend.edit(
                self._logits,
                _ints(edits).repeat([len(each.tokens) for each in edits.values()]),
                np.concatenate([each.tokens for each in edits.values()]),
                np.concatenate([each.divisors for each in edits.values()]),
                np.concatenate([each.biases for each in edits.values()]),
            )

    def _cut(self, cuts: Mapping[int, tuple[int, float, float]]) -> None:
        if cuts:
            top_k, top_p, min_p = zip(*cuts.values(), strict=True)
            self._backend.cut(
                self._logits, _ints(cuts), _ints(top_k), np.array(top_p, np.float32), np.array(min_p, np.float32)
            )

    def _logprobs(self, rows: Batched, chosen: Mapping[int, int]) -> dict[int, Logprobs]:
        if not rows:
            return {}
        backend, indices = self._backend, _ints(rows)
        totals = backend.log_sum_exp(self._unedited, indices)
        own = backend.pick(self._unedited, indices, _ints(chosen[index] for index in rows)) - totals
        tokens, logits = backend.top_k(self._unedited, indices, max(row.logprobs or 1 for row in rows.values()))
        results = zip(rows.items(), own.tolist(), tokens.tolist(), (logits - totals[:, None]).tolist(), strict=True)
        return {
            index: Logprobs(logprob, tuple(zip(top[: row.logprobs], top_logprobs, strict=False)))
            for (index, row), logprob, top, top_logprobs in results
        }


def _ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int32)
