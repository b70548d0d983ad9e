"""One request on a worker, from its arrival to its finish: its tokens, its text, and the reasons for it to end."""

from dataclasses import replace
from time import perf_counter

from treadle.kernels.device_sampling import DeviceSampler
from treadle.workers.constraints.banned_phrases import BannedPhraseMatcher
from treadle.workers.constraints.reasoning_limit import ReasoningLimit
from treadle.workers.drafts.drafter import Draft
from treadle.workers.engine.background_constraint import BackgroundConstraint
from treadle.workers.kv_cache.context_shift import ShiftRule, shift_rules_for
from treadle.workers.kv_cache.manager import KvCacheManager
from treadle.workers.kv_cache.page_pool import Reuse, root_key
from treadle.workers.kv_cache.sequences import Sequence, Slot
from treadle.workers.protocol.events import Finish, FinishReason, GenerationEvent, TokenLogprobs
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.sampling.infill import packed_pieces
from treadle.workers.sampling.state import SampledToken, SamplingState
from treadle.workers.text.chat.answer_parser import AnswerFormat
from treadle.workers.text.detokenizer import Detokenizer
from treadle.workers.text.line_limits import LineLimits
from treadle.workers.text.vocabulary import Vocabulary

# The most rewinds allowed between two emitted tokens. Without a limit, a request whose banned phrases forbid nearly
# everything would never end.
MAX_REWINDS = 2048


class RequestState:
    """Owns all of a request's state, and turns its sampled tokens into events.

    A token that may begin a banned phrase is held back, and is rewound if the phrase is completed. Every way of ending
    goes through `finish`, which emits what is held back. `limits` has the most tokens that each sequence can hold.
    """

    def __init__(
        self,
        request: EngineRequest,
        vocabulary: Vocabulary,
        limits: list[int],
        constraint: BackgroundConstraint | None = None,
        device_sampler: DeviceSampler | None = None,
    ) -> None:
        self._request = request
        self._end_tokens = vocabulary.end_token_ids.union(request.stop_tokens)

        room_tokens = request.max_new_tokens(limits)
        may_shift = request.keep_tokens is not None
        max_tokens = request.max_tokens if may_shift else min(request.max_tokens, room_tokens)
        self.tokens_left = max_tokens - len(request.resume_tokens)
        self.constraint = constraint if self.tokens_left > 0 else None  # With no token to sample, it needs no mask.

        history_tokens = len(request.prompt) + max(max_tokens, len(request.resume_tokens))
        dry_pieces = _pieces_for_search(request.sampling.dry_sequence_breakers, request, vocabulary)
        budget = request.reasoning_budget
        self._reasoning_limit = ReasoningLimit(budget, vocabulary) if budget else None
        self.sampling_state = SamplingState(
            request,
            dry_pieces,
            vocabulary.end_token_ids,
            history_tokens,
            constraint,
            device_sampler,
            self._reasoning_limit,
            packed_pieces(vocabulary) if "infill" in request.sampling.samplers else None,
        )

        self.slot = new_slot(request)
        self.shift_rules: dict[Sequence, ShiftRule] = {}  # empty unless the answer may outgrow the context
        if max_tokens > room_tokens:
            rules = shift_rules_for(request, limits, vocabulary.bos_id)
            self.shift_rules = dict(zip(self.slot.sequences, rules, strict=True))
        for sequence, rule in self.shift_rules.items():
            sequence.is_shifted = len(sequence.tokens) >= rule.limit_tokens
            rule.replay(sequence.tokens)

        self._phrase_guard = _new_phrase_guard(request, vocabulary)
        self._held: list[SampledToken] = []  # sampled, but not yet safe from being rewound
        self._rewinds = 0
        self._detokenizer = _new_detokenizer(request, vocabulary)
        self._line_limits = LineLimits(request) if request.min_indent or request.max_generation_seconds else None
        # The client of a resumed request already has this text, except for what the detokenizer holds back again here.
        for token in request.resume_tokens:
            text = self._detokenizer.push(token)
            if self._line_limits:
                self._line_limits.push(text, seconds=0)
        self._is_text_complete = False  # a stop string or a line limit has ended it
        self.embedding = b""  # for `Finish`, once the prompt is computed
        self.newest_token: int | None = None  # the last that was sampled, unless it was rewound
        self.has_ended = False
        self._arrived_at = perf_counter()
        self._first_token_at: float | None = None

    @property
    def has_quick_masks(self) -> bool:
        """Whether the request's next grammar mask should be quick to make. True if it has no grammar."""
        return self.constraint is None or self.constraint.is_quick

    def count_tokens_ahead(self) -> int:
        """Return how many more tokens can be sampled, at most, before the answer ends, shifts or has a token forced."""
        count = self.tokens_left
        if self._reasoning_limit:
            count = min(count, self._reasoning_limit.free_tokens)
        if self.shift_rules:
            sequence = self.slot.sequences[0]
            seen_tokens = len(sequence.tokens) - sequence.unseen_tokens
            count = min(count, self.shift_rules[sequence].limit_tokens - seen_tokens)
        return count

    def empty_draft(self, max_tokens: int) -> Draft:
        """Return a draft to be filled in, which must stop short of the answer's last token and of a context shift.

        A guided request has no room for one. Nor has a request with a slow grammar, whose masks would miss the step.
        """
        room_tokens = self.count_tokens_ahead() - 1 - self.slot.sequences[0].unseen_tokens
        if len(self.slot.sequences) > 1 or not self.has_quick_masks:
            room_tokens = 0
        return Draft(self.slot, self.sampling_state, max(0, min(max_tokens, room_tokens)), self.tokens_left)

    def accept(self, choice: SampledToken | None, cache: KvCacheManager) -> GenerationEvent | None:
        """Take the sampled token, or None if no token was allowed, and return what there is to report."""
        if self.tokens_left <= 0:
            return self.finish("length")
        if choice is None:
            return self._handle_dead_end(cache)
        self._first_token_at = self._first_token_at or perf_counter()
        self.tokens_left -= 1
        self.newest_token = choice.token
        self._held.append(choice)
        self.sampling_state.advance(choice)
        for sequence in self.slot.sequences:
            sequence.append(choice.token)

        if choice.token in self._end_tokens:
            return self.finish("eos")
        if self._phrase_guard:
            banned_tokens = self._phrase_guard.push(choice.token)
            if banned_tokens:
                return self._rewind(banned_tokens, cache)
        if self.tokens_left <= 0:
            return self.finish("length")
        if self._phrase_guard and self._phrase_guard.num_held_tokens:
            return None
        event = self._emit_held()
        if self._is_text_complete:
            return event.followed_by(self.finish("stop"))
        return event

    def finish(self, reason: FinishReason, detail: str = "") -> GenerationEvent:
        """Return the request's last event. A stop string or a line limit in the held text overrides `reason`."""
        self.has_ended = True
        event = self._emit_held()
        last_text = self._within_limits(self._detokenizer.flush())
        if self._line_limits and self._line_limits.is_reached:
            reason = "length"
        elif self._detokenizer.matched_stop is not None:
            reason = "stop"
            detail = self._detokenizer.matched_stop
        now = perf_counter()
        first_token_at = self._first_token_at or now
        prefill_seconds = first_token_at - self._arrived_at
        decode_seconds = now - first_token_at
        cached_tokens = min(self.slot.sequences[0].cached_tokens, len(self._request.prompt))
        is_shifted = any(sequence.is_shifted for sequence in self.slot.sequences)
        finish = Finish(reason, detail, cached_tokens, prefill_seconds, decode_seconds, is_shifted, self.embedding)
        finish = replace(
            finish,
            prefilled_tokens=self.slot.reached_tokens,
            rewound_tokens=self.slot.rewound_tokens,
            restored_tokens=min(cached_tokens, self.slot.sequences[0].restored_tokens),
        )
        return event.followed_by(GenerationEvent(self._request.id, text=last_text, finish=finish))

    def _handle_dead_end(self, cache: KvCacheManager) -> GenerationEvent | None:
        """No token was allowed: rewind a held token to try another, or else finish with the cause."""
        if self.constraint and self.constraint.error:
            return self.finish("impossible", self.constraint.error)
        if self._phrase_guard and self._phrase_guard.num_held_tokens:
            self._phrase_guard.drop_last()
            return self._rewind(1, cache)
        if self.sampling_state.is_masked or self.sampling_state.logit_biases:
            causes = "the grammar, allowed_token_ids, banned_strings and logit_bias"
            return self.finish("impossible", f"{causes} leave no token that is not banned")
        return self.finish("error", "no token can be chosen, since the model's logits are not finite")

    def _rewind(self, token_count: int, cache: KvCacheManager) -> GenerationEvent | None:
        """Take back the last held tokens, to sample again there. Return an event only if that ends the request."""
        del self._held[-token_count:]
        self.newest_token = None
        for sequence, rule in self.shift_rules.items():
            if sequence.is_shifted and len(sequence.tokens) - token_count <= rule.keep_tokens:
                return self.finish("length")  # The phrase began among tokens that a shift has dropped.
        self.tokens_left += token_count
        self.sampling_state.rewind(token_count)
        cache.rewind(self.slot, token_count)
        self._rewinds += 1
        if self._rewinds > MAX_REWINDS:
            return self.finish("impossible", f"banned_strings left no way to go on after {MAX_REWINDS} tries")
        return None

    def _emit_held(self) -> GenerationEvent:
        """Detokenize the held tokens into an event, up to the first stop string or line limit."""
        held, self._held = self._held, []
        self._rewinds = 0
        tokens: tuple[int, ...] = ()
        logprobs: tuple[TokenLogprobs, ...] = ()
        text = ""
        sampler_state = None
        for choice in held:
            if self._is_text_complete:
                break
            token, token_logprobs, sampler_state = choice
            tokens += (token,)
            if token_logprobs:
                logprobs += (token_logprobs,)
            if token not in self._end_tokens:
                text += self._within_limits(self._detokenizer.push(token))
        return GenerationEvent(self._request.id, tokens, text, logprobs, None, sampler_state)

    def _within_limits(self, text: str) -> str:
        """Return what the line limits keep of the detokenizer's new text, and note whether the text is complete."""
        self._is_text_complete = self._detokenizer.matched_stop is not None
        if self._line_limits is None:
            return text
        seconds = perf_counter() - self._first_token_at if self._first_token_at else 0
        text = self._line_limits.push(text, self._request.resume_seconds + seconds)
        self._is_text_complete |= self._line_limits.is_reached
        return text


RequestsByRow = dict[int, RequestState]  # requests that are ready to sample, by their row in the logits buffer


def new_slot(request: EngineRequest) -> Slot:
    """Make the scheduler's record of a request, with the places at which later requests may resume."""
    key = root_key(request.cache_owner or request.tenant, request.full_cache_salt)
    sequences = tuple(Sequence([*prompt, *request.resume_tokens], key) for prompt in request.prompts)
    for sequence, prompt in zip(sequences, request.prompts, strict=True):
        # The same prompt resumes just before its last token. A chat's next turn is likelier to resume earlier.
        sequence.add_resume_point(len(prompt) - 1, Reuse.POSSIBLE if request.history_tokens else Reuse.LIKELY)
    sequences[0].images = request.images
    sequences[0].add_resume_point(request.system_tokens, Reuse.SHARED)
    sequences[0].add_resume_point(request.history_tokens, Reuse.LIKELY)
    return Slot(
        request.id,
        sequences,
        reads_cache=request.cache_prompt,
        writes_cache=request.cache_prompt,
        tenant=request.tenant,
        may_rewind=bool(request.sampling.banned_strings),
    )


def _new_phrase_guard(request: EngineRequest, vocabulary: Vocabulary) -> BannedPhraseMatcher | None:
    phrases = request.sampling.banned_strings
    if not phrases:
        return None
    return BannedPhraseMatcher(_pieces_for_search(phrases, request, vocabulary), phrases)


def _new_detokenizer(request: EngineRequest, vocabulary: Vocabulary) -> Detokenizer:
    """Make the request's detokenizer, which also matches its stop strings."""
    answer_format = None
    if request.reasoning_start != "never":
        answer_format = AnswerFormat(request.reasoning_start, request.reasoning_tags)
    stop_controls = _control_tokens_in(request.stops, request, vocabulary)
    return Detokenizer(
        vocabulary, request.stops, request.shown_tokens, stop_controls, answer_format, request.min_tokens
    )


def _control_tokens_in(texts: tuple[str, ...], request: EngineRequest, vocabulary: Vocabulary) -> list[int]:
    """Return the control tokens that are spelled out in `texts`, which is one of the request's lists of strings."""
    if not request.named_controls:
        return []
    joined = "\0".join(texts)
    return [token for token in request.named_controls if vocabulary.control_tokens[token] in joined]


def _pieces_for_search(texts: tuple[str, ...], request: EngineRequest, vocabulary: Vocabulary) -> list[bytes]:
    """Return each token's bytes, in which to search for `texts`. Control tokens named in `texts` are spelled out."""
    control_tokens = _control_tokens_in(texts, request, vocabulary)
    if not control_tokens:
        return vocabulary.pieces
    pieces = vocabulary.pieces.copy()
    for token in control_tokens:
        pieces[token] = vocabulary.piece(token, special=True)
    return pieces
