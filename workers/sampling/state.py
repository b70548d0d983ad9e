"""All that sampling knows about one request."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Protocol

import numpy as np

from treadle.kernels.backend import Ints
from treadle.kernels.host.candidates import CandidateStages, Draw
from treadle.kernels.host.history import History
from treadle.workers.protocol.events import TokenLogprobs
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.sampling.history import Repeats
from treadle.workers.sampling.order import end_on_backend, plan_chain, plan_fusion
from treadle.workers.sampling.random import uniform

_MAX_BIAS = 1e30
_MAX_STAGES = 1 << 16  # random numbers are numbered by stage, and then by how often a token was taken back


@dataclass(frozen=True, slots=True)
class Choice:
    token: int
    logprobs: TokenLogprobs | None = None
    state: float | None = None  # of mirostat or adaptive-p, after this token


class Constraint(Protocol):
    """A grammar's place in the answer so far."""

    @property
    def error(self) -> str:
        """Why it allows nothing more, if it has failed."""

    def fill(self, allowed: Ints) -> None:
        """Write the bits of `Backend.mask` for the next token."""

    def advance(self, token: int) -> None: ...

    def rewind(self, count: int) -> None: ...


class SamplingState:
    """It is built from the request alone, so the cache, a preemption or a move to another worker cannot change it.

    `constraint` has already been given the request's `resume`. At most `capacity` tokens are held, the prompt's too.
    """

    def __init__(
        self,
        request: EngineRequest,
        pieces: Sequence[bytes],
        end_tokens: frozenset[int],
        capacity: int,
        constraint: Constraint | None = None,
    ) -> None:
        self.settings = settings = request.sampling
        self.chain = plan_chain(settings, len(pieces))
        self.end_on_backend = end_on_backend(self.chain, settings)
        self.logprobs, self.post_sampling = request.logprobs, request.post_sampling
        self.is_guided = len(request.prompts) == 2
        self.constraint, self._allowed = constraint, np.frombuffer(request.allowed_mask, np.int32)
        self.is_masked = bool(constraint or request.allowed_mask)
        self._choice, self._prompt_tokens = request.choice, len(request.prompt)
        self._tokens = [*request.prompt, *request.resume_tokens]
        self._states = [request.resume_sampler_state]
        self._taken_back: dict[int, list[int]] = {}  # by position

        self._biases = {
            token: bias if bias == -inf else min(max(bias, -_MAX_BIAS), _MAX_BIAS)
            for token, bias in settings.logit_bias
        }
        if constraint:  # The end tokens are all that it allows at its end, so they cannot be banned.
            self._biases = {id: bias for id, bias in self._biases.items() if bias > -inf or id not in end_tokens}
        elif settings.ignore_eos:
            self._biases |= dict.fromkeys(end_tokens, -inf)
        is_counted = "penalties" in self.chain or "dry" in self.chain
        fusion = plan_fusion(self.chain, self.end_on_backend, settings)
        self._repeats = Repeats(settings, self._tokens, capacity, pieces, fusion) if is_counted else None
        # The places in the chain from and to which the CPU's top-k takes the row, given that history.
        self.fused = self.history if fusion.before or fusion.after else None
        self.fused_from = self.end_on_backend - len(fusion.before)
        self.fused_to = self.end_on_backend + bool(fusion.after) + len(fusion.after)
        self._candidate_stages = CandidateStages(settings, self.history if is_counted else None)

    @property
    def history(self) -> History:
        assert self._repeats
        return self._repeats.history

    @property
    def state(self) -> float | None:
        return self._states[-1]

    @property
    def biases(self) -> dict[int, float]:
        taken_back = self._taken_back.get(len(self._tokens))
        return self._biases | dict.fromkeys(taken_back, -inf) if taken_back else self._biases

    def fill_mask(self, allowed: Ints) -> None:
        """`allowed` comes with every bit set."""
        if self.constraint:
            self.constraint.fill(allowed)
        if len(self._allowed):
            allowed &= self._allowed

    def advance(self, choice: Choice) -> None:
        self._tokens.append(choice.token)
        self._states.append(choice.state)
        if self._repeats:
            self._repeats.advance()
        if self.constraint:
            self.constraint.advance(choice.token)

    def take_back(self, count: int) -> None:
        """Forget the last tokens, and ban the first of them from its place."""
        position = len(self._tokens) - count
        self._taken_back = {at: tokens for at, tokens in self._taken_back.items() if at <= position}
        self._taken_back.setdefault(position, []).append(self._tokens[position])
        del self._tokens[position:], self._states[-count:]
        if self._repeats:
            self.history.rewind(count)
        if self.constraint:
            self.constraint.rewind(count)

    def draw_from(self, place: int) -> Draw:
        """The draw of the next token from candidates, after the stages from `place` on in the chain."""
        stages = self.chain[place:]
        if "xtc" in stages:
            stages = tuple(name for at, name in enumerate(stages, place) if name != "xtc" or self.xtc_strikes(at))
        average = self.settings.adaptive_target if self.state is None else self.state
        return self._candidate_stages.draw(stages, self.uniform(), average)

    def xtc_strikes(self, place: int) -> bool:
        """Whether the XTC at this place in the chain acts on the next token."""
        return self.uniform(stage=1 + place) < self.settings.xtc_probability

    def uniform(self, stage: int = 0) -> float:
        """A random number for the next token. Stage 0 is the draw. Each try at one place gets fresh ones."""
        position = len(self._tokens)
        stage += _MAX_STAGES * len(self._taken_back.get(position, ()))
        return uniform(self.settings.seed, self._choice, position - self._prompt_tokens, stage)
