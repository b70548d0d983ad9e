"""All that sampling knows about one request."""

from collections.abc import Sequence
from math import inf

from treadle.kernels.backend import MAX_CANDIDATES
from treadle.workers.protocol import Request
from treadle.workers.sampling.dry import Dry
from treadle.workers.sampling.penalties import Edits, Penalties
from treadle.workers.sampling.random import uniform

# Within these, float32 holds a biased logit, and its quotient by the temperature is never NaN.
_MAX_BIAS = 1e30
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-20, 1e30


class Row:
    """It is built from the request alone, so the cache, a preemption or a move to another worker cannot change it."""

    def __init__(self, request: Request, pieces: Sequence[bytes], end_tokens: frozenset[int]) -> None:
        self.settings = settings = request.sampling
        self.logprobs = request.logprobs
        self._choice, self._prompt_tokens = request.choice, len(request.prompt)
        self._history = [*request.prompt, *request.resume]

        biases = {
            token: bias if bias == -inf else min(max(bias, -_MAX_BIAS), _MAX_BIAS)
            for token, bias in settings.logit_bias
        }
        if settings.ignore_eos:
            biases |= dict.fromkeys(end_tokens, -inf)
        self.bias = Edits.adding(biases) if biases else None
        self.penalties = Penalties(settings, self._history, len(pieces)) if Penalties.is_on(settings) else None
        self.dry = Dry(settings, self._history, pieces) if Dry.is_on(settings) else None

        self.is_greedy = settings.temperature <= 0
        self.temperature = min(max(settings.temperature, _MIN_TEMPERATURE), _MAX_TEMPERATURE)
        self.top_k = settings.top_k if 0 < settings.top_k < len(pieces) else 0
        if self.is_greedy and not self.penalties and not self.dry:
            self.top_k = 1
        self.is_wide = not 0 < self.top_k <= MAX_CANDIDATES

    def advance(self, token: int) -> None:
        self._history.append(token)
        if self.penalties:
            self.penalties.advance()
        if self.dry:
            self.dry.advance()

    def uniform(self) -> float:
        """The random number for the next token. At 0, the draw takes the best candidate."""
        if self.is_greedy:
            return 0.0
        return uniform(self.settings.seed, self._choice, len(self._history) - self._prompt_tokens)
