"""One request on a worker, from its arrival to its ending."""

from time import perf_counter

from treadle.workers.constraints.banned_phrases import PhraseGuard
from treadle.workers.engine.scheduler import Scheduler
from treadle.workers.engine.sequences import Sequence, Slot
from treadle.workers.engine.speculation import Drafter
from treadle.workers.kv_cache.context_shift import Shift, shifts_for
from treadle.workers.kv_cache.page_pool import root_key
from treadle.workers.protocol.events import Finish, FinishReason, GenerationEvent
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.sampling.state import Choice, Constraint, SamplingState
from treadle.workers.text.chat.answer_parser import AnswerFormat
from treadle.workers.text.detokenizer import Detokenizer
from treadle.workers.text.vocabulary import Vocabulary

# Tokens taken back since the last was let out. Phrases that forbid nearly everything would otherwise never end.
MAX_REWINDS = 2048


class RequestState:
    """Owns all of a request's state. Every way of ending goes through `end`, which lets out what is held back."""

    def __init__(
        self, request: EngineRequest, vocabulary: Vocabulary, limits: list[int], constraint: Constraint | None = None
    ) -> None:
        self._request = request
        self._end_tokens = vocabulary.end_tokens.union(request.stop_tokens)
        room = request.max_new_tokens(limits)
        max_tokens = min(request.max_tokens, room) if request.keep_tokens is None else request.max_tokens
        self.tokens_left = max_tokens - len(request.resume_tokens)
        capacity = len(request.prompt) + max(max_tokens, len(request.resume_tokens))
        pieces = _pieces_for(request.sampling.dry_sequence_breakers, request, vocabulary)
        self.row = SamplingState(request, pieces, vocabulary.end_tokens, capacity, constraint)
        root = root_key(request.tenant, request.cache_salt)
        sequences = tuple(Sequence([*prompt, *request.resume_tokens], root) for prompt in request.prompts)
        self.slot = Slot(request.id, sequences, reads_cache=request.cache_prompt, writes_cache=request.cache_prompt)
        self.shifts: dict[Sequence, Shift] = {}
        if max_tokens > room:
            self.shifts = dict(zip(sequences, shifts_for(request, limits, vocabulary.bos), strict=True))
        for sequence, shift in self.shifts.items():
            sequence.is_shifted = len(sequence.tokens) >= shift.limit
            shift.replay(sequence.tokens)

        phrases = request.sampling.banned_strings
        self._guard = PhraseGuard(_pieces_for(phrases, request, vocabulary), phrases) if phrases else None
        self._held: list[Choice] = []  # chosen, but not yet safe from being taken back
        self._rewinds = 0
        reasoning = (
            None
            if request.reasoning_start == "never"
            else AnswerFormat(request.reasoning_start, request.reasoning_tags)
        )
        stop_controls = _controls_in(request.stops, request, vocabulary)
        self._text = Detokenizer(vocabulary, request.stops, request.shown_tokens, stop_controls, reasoning)
        for token in request.resume_tokens:  # The client has this text, but for what the stream now holds back again.
            self._text.push(token)
        self.embedding = b""  # for its ending, once the prompt has been read
        self.newest_token: int | None = None  # the last that was chosen, unless it was taken back
        self.drafter = Drafter()
        self._arrived = perf_counter()
        self._first_token: float | None = None

    def draft(self, most: int, least_chance: float) -> list[int]:
        """A guess at its next tokens, which stops short of its last token and of a shift."""
        sequence, *negative = self.slot.sequences
        if negative:
            return []
        if shift := self.shifts.get(sequence):
            most = min(most, shift.limit - len(sequence.tokens) - 1)
        return self.drafter.draft(sequence.tokens, min(most, self.tokens_left - 1), least_chance)

    def accept(self, choice: Choice | None, scheduler: Scheduler) -> GenerationEvent | None:
        """Take what the sampler made of this request's logits, and return what there is to report."""
        if self.tokens_left <= 0:
            return self.end("length")
        if choice is None:
            return self._at_dead_end(scheduler)
        self._first_token = self._first_token or perf_counter()
        self.tokens_left -= 1
        self.newest_token = choice.token
        self._held.append(choice)
        self.row.advance(choice)
        for sequence in self.slot.sequences:
            sequence.tokens.append(choice.token)

        if choice.token in self._end_tokens:
            return self.end("eos")
        if self._guard and (count := self._guard.push(choice.token)):
            return self._take_back(count, scheduler)
        if self.tokens_left <= 0:
            return self.end("length")
        if self._guard and self._guard.held:
            return None
        event = self._let_out()
        return event if self._text.stopped is None else event.followed_by(self.end("stop"))

    def end(self, reason: FinishReason, detail: str = "") -> GenerationEvent:
        event, text = self._let_out(), self._text.flush()
        if self._text.stopped is not None:
            reason, detail = "stop", self._text.stopped
        now = perf_counter()
        first_token = self._first_token or now
        cached_tokens = min(self.slot.sequences[0].cached_tokens, len(self._request.prompt))
        shifted = any(sequence.is_shifted for sequence in self.slot.sequences)
        seconds = first_token - self._arrived, now - first_token
        ending = Finish(reason, detail, cached_tokens, *seconds, shifted, self.embedding)
        return event.followed_by(GenerationEvent(self._request.id, text=text, finish=ending))

    def _at_dead_end(self, scheduler: Scheduler) -> GenerationEvent | None:
        if self.row.constraint and self.row.constraint.error:
            return self.end("impossible", self.row.constraint.error)
        if self._guard and self._guard.held:
            self._guard.drop_last()
            return self._take_back(1, scheduler)
        if self.row.is_masked or self.row.biases:
            causes = "the grammar, allowed_token_ids, banned_strings and logit_bias"
            return self.end("impossible", f"{causes} leave no token that is not banned")
        return self.end("error", "no token can be chosen, since the model's logits are not finite")

    def _take_back(self, count: int, scheduler: Scheduler) -> GenerationEvent | None:
        del self._held[-count:]
        self.newest_token = None
        if any(each.is_shifted and len(each.tokens) - count <= shift.keep for each, shift in self.shifts.items()):
            return self.end("length")  # The phrase began among tokens that a shift has dropped.
        self.tokens_left += count
        self.row.take_back(count)
        scheduler.rewind(self.slot, count)
        self._rewinds += 1
        if self._rewinds > MAX_REWINDS:
            return self.end("impossible", f"banned_strings left no way to go on after {MAX_REWINDS} tries")
        return None

    def _let_out(self) -> GenerationEvent:
        """The held tokens, as far as a stop string."""
        choices, text = [], ""
        for choice in self._held:
            if self._text.stopped is None:
                choices.append(choice)
                text += "" if choice.token in self._end_tokens else self._text.push(choice.token)
        self._held, self._rewinds = [], 0
        logprobs = tuple([choice.logprobs for choice in choices if choice.logprobs])
        state = choices[-1].state if choices else None
        return GenerationEvent(
            self._request.id, tuple([choice.token for choice in choices]), text, logprobs, None, state
        )


def _controls_in(texts: tuple[str, ...], request: EngineRequest, vocabulary: Vocabulary) -> list[int]:
    """The control tokens that one of the request's lists of strings names."""
    if not request.named_controls:
        return []
    joined = "\0".join(texts)
    return [token for token in request.named_controls if vocabulary.controls[token] in joined]


def _pieces_for(texts: tuple[str, ...], request: EngineRequest, vocabulary: Vocabulary) -> list[bytes]:
    """Each token's bytes, for a search for `texts`. The control tokens that those name are written out."""
    if not (controls := _controls_in(texts, request, vocabulary)):
        return vocabulary.pieces
    pieces = vocabulary.pieces.copy()
    for token in controls:
        pieces[token] = vocabulary.piece(token, special=True)
    return pieces
