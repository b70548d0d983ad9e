"""What the sampler keeps for one request from token to token."""

from array import array
from collections.abc import Iterable, Sequence
from math import inf, log
from typing import NamedTuple, Protocol

import numpy as np

from treadle.kernels.device_sampling import DeviceDraw, DeviceSampler
from treadle.kernels.host.candidates import CandidateDraw, CandidateSettings, PackedPieces
from treadle.kernels.host.history import TokenHistory
from treadle.kernels.tensors import Ints
from treadle.workers.constraints.reasoning_limit import ReasoningLimit
from treadle.workers.protocol.events import TokenLogprobs
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.sampling.chain import plan_chain
from treadle.workers.sampling.device_chain import PreparedChains, plan_device_chain
from treadle.workers.sampling.history import HistoryTracker
from treadle.workers.sampling.random import uniform
from treadle.workers.sampling.stages import STAGES

_MAX_BIAS = 1e30
# How many streams of random numbers one attempt at a token has. After a rewind, the next attempt gets the next set.
_STREAMS_PER_ATTEMPT = 1 << 16


class SampledToken(NamedTuple):
    """A token that the sampler has drawn for a request."""

    token: int
    logprobs: TokenLogprobs | None = None
    sampler_state: float | None = None  # mirostat's mu or adaptive-p's running average, after this token


class Constraint(Protocol):
    """What limits an answer's next token, given the answer so far. `GrammarMatcher` is one."""

    @property
    def error(self) -> str:
        """Why it allows nothing more, if it has failed."""

    @property
    def is_quick(self) -> bool:
        """Whether its last mask took so little work that a step may wait for the next. Any thread may ask."""

    def fill_mask(self, allowed: Ints) -> None:
        """Write into `allowed` [mask_words] the bits of `SamplingBackend.mask` for the next token."""

    def advance(self, token: int) -> None:
        """Move past a token that it allowed."""

    def rewind(self, count: int) -> None:
        """Go back over the last `count` tokens."""


class SamplingState:
    """One request's sampler chain, token history, biases, constraint and random numbers.

    It is built from the request alone, so the cache, a preemption or a move to another worker cannot change it.
    """

    def __init__(
        self,
        request: EngineRequest,
        pieces: Sequence[bytes],
        end_tokens: frozenset[int],
        capacity: int,
        constraint: Constraint | None = None,
        device: DeviceSampler | None = None,
        reasoning_limit: ReasoningLimit | None = None,
        packed_pieces: PackedPieces | None = None,
    ) -> None:
        """`pieces` has the bytes of each token in the vocabulary, and `capacity` counts the prompt's tokens too.

        `constraint` has already been given the request's `resume_tokens`. `device` samples the request if it can.
        `packed_pieces` is for a chain with the infill sampler.
        """
        self.params = request.sampling
        self.vocab_size = len(pieces)
        self.chain = plan_chain(self.params, self.vocab_size)
        self.is_guided = len(request.prompts) == 2

        # Logprobs are the model's own, or those that the mask has left, or those that the chain has left.
        self.num_top_logprobs = request.logprobs or 0
        self.wants_raw_logprobs = request.logprobs is not None and not (request.post_sampling or request.post_mask)
        self.wants_masked_logprobs = request.logprobs is not None and request.post_mask
        self.wants_processed_logprobs = request.logprobs is not None and request.post_sampling

        self.constraint = constraint
        self._is_always_masked = bool(constraint or request.allowed_mask)
        self.is_masked = self._is_always_masked  # for the next token
        self._allowed_mask = np.frombuffer(request.allowed_mask, np.int32)
        self._request_biases = _request_biases(self.params, end_tokens, is_constrained=constraint is not None)

        # Until `min_tokens` the end tokens are banned: by the mask if there is one, since it may allow nothing else.
        self._min_tokens = request.min_tokens
        self._model_end_tokens = end_tokens
        self._end_tokens = end_tokens.union(request.stop_tokens)
        self._early_biases = self._request_biases
        if request.min_tokens and not self._is_always_masked:
            self._early_biases = self._request_biases | dict.fromkeys(self._end_tokens, -inf)

        self._choice_index = request.choice
        self._num_prompt_tokens = len(request.prompt)
        self._tokens = array("i", request.prompt + request.resume_tokens)
        self._sampler_states = [request.resume_sampler_state]  # at the start, and then after each token sampled here
        self._rejected: dict[int, list[int]] = {}  # the tokens that were rewound, by their position

        self._reasoning_limit = reasoning_limit
        self._forced_token: int | None = None
        if reasoning_limit:
            for token in request.resume_tokens:
                reasoning_limit.advance(token)
            self._update_forced_token(reasoning_limit)

        needs_hosts_logprobs = self.wants_masked_logprobs or self.wants_processed_logprobs
        needs_host = any((self.is_guided, self._is_always_masked, self.params.banned_strings, needs_hosts_logprobs))
        device_chain = plan_device_chain(self.params, self.chain, self._early_biases)
        self.is_on_device = bool(device and device_chain and not needs_host)
        if device and device_chain and self.is_on_device:
            self._device_chains = PreparedChains(device, device_chain, self._request_biases)
        self._penalty_tokens = self.params.repeat_last_n if "penalties" in self.chain.stages else 0

        self._tracker: HistoryTracker | None = None
        if not self.is_on_device and (self._penalty_tokens or "dry" in self.chain.stages):
            self._tracker = HistoryTracker(self.params, self._tokens, capacity, pieces, self.chain.fused)
        history = self._tracker.history if self._tracker else None
        has_fused_penalties = bool(self.chain.fused.before_top_k or self.chain.fused.after_top_k)
        self.fused_history = history if has_fused_penalties else None  # for `SamplingBackend.fused_top_k`
        self._candidate_settings = CandidateSettings(self.params, history, packed_pieces)

    @property
    def history(self) -> TokenHistory:
        """The token history, which only a chain with penalties or DRY has."""
        assert self._tracker
        return self._tracker.history

    @property
    def sampler_state(self) -> float | None:
        """Mirostat's mu or adaptive-p's running average after the last token, or None if there is none yet."""
        return self._sampler_states[-1]

    @property
    def logit_biases(self) -> dict[int, float]:
        """The logit biases for the next token: the request's own, and a ban on what was rewound from here."""
        biases = self._early_biases if self._is_early else self._request_biases
        rejected = self._rejected.get(len(self._tokens))
        return biases | dict.fromkeys(rejected, -inf) if rejected else biases

    @property
    def generated_tokens(self) -> int:
        return len(self._tokens) - self._num_prompt_tokens

    @property
    def _is_early(self) -> bool:
        """Whether the next token is among the first `min_tokens`."""
        return self.generated_tokens < self._min_tokens

    def fill_mask(self, allowed: Ints) -> None:
        """Clear the bits of the tokens that cannot come next. `allowed` [mask_words] comes with every bit set."""
        if self.constraint:
            self.constraint.fill_mask(allowed)
        if len(self._allowed_mask):
            allowed &= self._allowed_mask
        if self._forced_token is not None:
            _narrow(allowed, _mask_of([self._forced_token], len(allowed)))
        if self._is_early:
            _narrow(allowed, ~_mask_of(self._end_tokens, len(allowed)))

    def advance(self, sampled: SampledToken) -> None:
        """Take in a token that the request has accepted."""
        self._tokens.append(sampled.token)
        self._sampler_states.append(sampled.sampler_state)
        if self._tracker:
            self._tracker.advance()
        if self.constraint:
            self.constraint.advance(sampled.token)
        if self._reasoning_limit:
            self._reasoning_limit.advance(sampled.token)
            self._update_forced_token(self._reasoning_limit)

    def rewind(self, count: int) -> None:
        """Forget the last `count` tokens, and ban the first of them from its position."""
        position = len(self._tokens) - count
        self._rejected = {earlier: tokens for earlier, tokens in self._rejected.items() if earlier <= position}
        self._rejected.setdefault(position, []).append(self._tokens[position])
        del self._tokens[position:]
        del self._sampler_states[-count:]
        if self._tracker:
            self._tracker.history.rewind(count)
        if self.constraint:
            self.constraint.rewind(count)
        if self._reasoning_limit:
            self._reasoning_limit.rewind(count)
            self._update_forced_token(self._reasoning_limit)

    def _update_forced_token(self, limit: ReasoningLimit) -> None:
        """Note the token that must close the reasoning next. One that the request bans is not forced."""
        token = limit.forced_token
        self._forced_token = None if token is None or self.logit_biases.get(token) == -inf else token
        self.is_masked = self._is_always_masked or self._forced_token is not None

    def device_draw(self, row: int, ahead: list[int]) -> DeviceDraw:
        """The draw of the token that follows the accepted tokens and those `ahead`: references, and a draft."""
        token_index = len(self._tokens) + len(ahead) - self._num_prompt_tokens
        window = b""
        if self._penalty_tokens:
            recent = self._tokens[-self._penalty_tokens :]
            recent.extend(ahead)
            window = recent[-self._penalty_tokens :].tobytes()
        chain = self._device_chains.early if token_index < self._min_tokens else self._device_chains.usual
        if self._forced_token is not None:
            chain = self._device_chains.forcing(self._forced_token)
        return row, chain, uniform(self.params.seed, self._choice_index, token_index, 0), window

    def candidate_draw(self, start: int) -> CandidateDraw:
        """The draw of the next token from candidates, after the chain's stages from position `start` on."""
        return self._prepare_draw(self._candidate_forms(start), self.uniform())

    def draft_draw(self, ahead_tokens: int) -> CandidateDraw:
        """The draw that follows `ahead_tokens` of a draft, with every stage that can run on candidates here."""
        lacking = ("",) if self._tracker else ("", STAGES["penalties"].on_candidates)
        forms = tuple(form for form in self._candidate_forms(0, ahead_tokens) if form not in lacking)
        return self._prepare_draw(forms, self.uniform(ahead_tokens=ahead_tokens))

    def _candidate_forms(self, start: int, ahead_tokens: int = 0) -> tuple[str, ...]:
        """The stages from position `start` on, without an XTC that does not fire."""
        stages = self.chain.stages
        forms = self.chain.candidate_forms[start:]
        if "xtc" not in stages:
            return forms
        return tuple(
            form
            for position, form in enumerate(forms, start)
            if stages[position] != "xtc" or self.xtc_fires(position, ahead_tokens)
        )

    def _prepare_draw(self, forms: tuple[str, ...], draw_uniform: float) -> CandidateDraw:
        adaptive_average = self._sampler_states[-1]
        if adaptive_average is None:
            adaptive_average = self.params.adaptive_target
        end_token = self._infill_end_token() if "infill" in self.chain.stages else -1
        return self._candidate_settings.prepare_draw(forms, draw_uniform, adaptive_average, end_token)

    def _infill_end_token(self) -> int:
        """The end token that the infill sampler may put in place of the candidates, or -1 if none is surely allowed."""
        biases = self.logit_biases
        allowed = (token for token in self._model_end_tokens if biases.get(token) != -inf)
        return -1 if self.is_masked else min(allowed, default=-1)

    def xtc_fires(self, position: int, ahead_tokens: int = 0) -> bool:
        """Whether the XTC at this position in the chain acts on the next token, or on one further ahead."""
        return self.uniform(1 + position, ahead_tokens) < self.params.xtc_probability

    def uniform(self, stream: int = 0, ahead_tokens: int = 0) -> float:
        """A random number for the next token, or for one further ahead.

        Stream 0 is the draw's. Each attempt at a token gets fresh numbers.
        """
        position = len(self._tokens) + ahead_tokens
        attempt = len(self._rejected.get(position, ()))
        token_index = position - self._num_prompt_tokens
        return uniform(self.params.seed, self._choice_index, token_index, stream + _STREAMS_PER_ATTEMPT * attempt)

    @property
    def mirostat_mu(self) -> float:
        """The most surprise, in bits, that mirostat allows the next token."""
        mu = self.sampler_state
        return 2 * self.params.mirostat_tau if mu is None else mu

    def mirostat_mu_after(self, logprob: float) -> float:
        """What mu becomes once a token with this logprob is drawn."""
        surprise_bits = -logprob / log(2)
        return self.mirostat_mu - self.params.mirostat_eta * (surprise_bits - self.params.mirostat_tau)


def _mask_of(tokens: Iterable[int], words: int) -> Ints:
    """The mask [words] that allows just these tokens."""
    bits = np.zeros(words, np.uint32)
    for token in tokens:
        bits[token // 32] |= 1 << token % 32
    return bits.view(np.int32)


def _narrow(allowed: Ints, wanted: Ints) -> None:
    """Clear the bits of `allowed` that are not `wanted`, unless that would leave none."""
    if (allowed & wanted).any():
        allowed &= wanted


def _request_biases(params: SamplingParams, end_tokens: frozenset[int], is_constrained: bool) -> dict[int, float]:
    """What `logit_bias` and `ignore_eos` add to the logits, by token."""
    biases = {
        token: bias if bias == -inf else min(max(bias, -_MAX_BIAS), _MAX_BIAS) for token, bias in params.logit_bias
    }
    if is_constrained:  # The end tokens are all that a grammar allows at its end, so they cannot be banned.
        return {token: bias for token, bias in biases.items() if bias > -inf or token not in end_tokens}
    if params.ignore_eos:
        return biases | dict.fromkeys(end_tokens, -inf)
    return biases
