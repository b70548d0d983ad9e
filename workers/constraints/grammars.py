"""Compiles grammars on a worker and follows them token by token, through llguidance. translator.py has checked them.

None of this may hold the GIL for long, since the engine's thread needs it. llguidance releases it to compile a grammar
and to make a mask, but not to consume a token, which can take an ambiguous grammar many milliseconds.
"""

from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import CancelledError
from functools import lru_cache
from threading import Event
from time import thread_time

from llguidance import LLExecutor, LLMatcher, LLTokenizer, TokenizerWrapper

from treadle.kernels.tensors import Ints
from treadle.workers.constraints.answer_grammar import ANSWER_LARK_PREFIX
from treadle.workers.constraints.gbnf.tokens import TokenBinder
from treadle.workers.constraints.translator import tidy_error
from treadle.workers.constraints.triggers import compile_trigger, find_trigger
from treadle.workers.protocol.errors import InputError
from treadle.workers.text.chat.tool_calls.formats import all_markup, control_tokens_in
from treadle.workers.text.vocabulary import Vocabulary

# A mask that takes less CPU time than this counts as quick. A JSON schema's masks take about a tenth of this.
QUICK_MASK_SECONDS = 0.001
LARGE_GRAMMAR_CHARACTERS = 32 << 10  # Such a grammar takes about 10 ms to compile.
CACHED_GRAMMARS = 8


class GrammarMatcher:
    """A grammar's state in one answer, which says what tokens may come next. It is the sampler's `Constraint`."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer) -> None:
        self.is_quick = True
        self._matcher = matcher
        self._tokenizer = tokenizer

    @property
    def error(self) -> str:
        if not self._matcher.is_error():
            return ""
        return f"the grammar failed: {tidy_error(self._matcher.get_error())}"

    def fill_mask(self, allowed: Ints) -> None:
        start = thread_time()
        self._matcher.unsafe_compute_mask_ptr(allowed.ctypes.data, allowed.nbytes)
        self.is_quick = thread_time() - start < QUICK_MASK_SECONDS
        if self._matcher.is_error():
            allowed[:] = 0

    def advance(self, token: int) -> None:
        if self.is_quick:  # The mask tried this token among all others, so consuming it costs less than the mask did.
            self._matcher.consume_token(token)
        else:
            self.replay([token])

    def replay(self, tokens: Iterable[int], cancelled: Event | None = None) -> None:
        """Move past `tokens` without holding the GIL. Raises CancelledError once `cancelled` is set."""
        # Only an executor consumes without the GIL, and only for two matchers or more. So the second is a matcher that
        # has already failed, which costs nothing.
        executor = LLExecutor(num_threads=1)
        failed_matcher = LLMatcher(self._tokenizer, "", log_level=0)
        for token in tokens:
            if cancelled and cancelled.is_set():
                raise CancelledError
            executor.consume_token_par([(self._matcher, token), (failed_matcher, token)])

    def rewind(self, count: int) -> None:
        self._matcher.rollback(count)


class LazyMatcher(GrammarMatcher):
    """A grammar that allows anything until a trigger matches the answer's text, and applies from there on."""

    def __init__(
        self, matcher: LLMatcher, tokenizer: LLTokenizer, triggers: Sequence[str], vocabulary: Vocabulary
    ) -> None:
        super().__init__(matcher, tokenizer)
        self._unused_matcher = matcher
        self._triggers = [compile_trigger(pattern) for pattern in triggers]
        self._vocabulary = vocabulary
        # The answer, with its control tokens written out, up to the token that completed the trigger.
        self._text = bytearray()
        self._tokens: list[tuple[int, int]] = []  # those tokens, each with its start in the text
        self._tokens_since_trigger: int | None = None

    def fill_mask(self, allowed: Ints) -> None:
        if self._tokens_since_trigger is not None:
            super().fill_mask(allowed)

    def advance(self, token: int) -> None:
        if self._tokens_since_trigger is None:
            self._look_for_trigger(token)
        elif self.is_quick:
            self._tokens_since_trigger += 1
            super().advance(token)
        else:
            self.replay([token])

    def replay(self, tokens: Iterable[int], cancelled: Event | None = None) -> None:
        remaining = list(tokens)[::-1]
        while remaining and self._tokens_since_trigger is None:
            if cancelled and cancelled.is_set():
                raise CancelledError
            self._look_for_trigger(remaining.pop())
        if self._tokens_since_trigger is not None:
            self._tokens_since_trigger += len(remaining)
            super().replay(reversed(remaining), cancelled)

    def rewind(self, count: int) -> None:
        if self._tokens_since_trigger is not None:
            if count <= self._tokens_since_trigger:
                self._tokens_since_trigger -= count
                super().rewind(count)
                return
            count -= self._tokens_since_trigger
            self._tokens_since_trigger = None
            self._matcher = self._unused_matcher
        _, text_start = self._tokens[-count]
        del self._text[text_start:]
        del self._tokens[-count:]

    def _look_for_trigger(self, token: int) -> None:
        start_seconds = thread_time()
        self._tokens.append((token, len(self._text)))
        self._text += self._vocabulary.piece(token, special=True)
        grammar_start = find_trigger(self._triggers, bytes(self._text))
        self.is_quick = thread_time() - start_seconds < QUICK_MASK_SECONDS
        if grammar_start is None:
            return
        self._tokens_since_trigger = 0
        self._matcher = self._unused_matcher.deep_copy()
        for earlier_token, text_start in self._tokens:
            piece = self._vocabulary.piece(earlier_token, special=True)
            if text_start + len(piece) > grammar_start:
                self._consume(earlier_token, piece, skipped_bytes=max(0, grammar_start - text_start))

    def _consume(self, token: int, piece: bytes, skipped_bytes: int) -> None:
        """Give the grammar a token of the trigger: whole if it takes that, or else as text, which it may spell out."""
        if not skipped_bytes and self._matcher.validate_tokens([token]):
            super().replay([token])
        else:
            super().replay(self._tokenizer.tokenize_bytes(piece[skipped_bytes:]))


class GrammarMatcherFactory:
    """Compiles grammars for one vocabulary. Compiling releases the GIL, so it can run on a thread beside the steps."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._token_binder = TokenBinder(vocabulary)
        self._tokenizer = _guidance_tokenizer(vocabulary, text_controls=set())
        # In the grammar of a chat's answer, the control tokens that mark reasoning and calls match their text.
        markup_tokens = control_tokens_in(all_markup(), vocabulary)
        self._answer_tokenizer = _guidance_tokenizer(vocabulary, markup_tokens) if markup_tokens else self._tokenizer
        self._cached_matcher = lru_cache(CACHED_GRAMMARS)(self._new_matcher)

    def compile(
        self,
        grammar: str,
        resume: Sequence[int],
        prefix: str = "",
        cancelled: Event | None = None,
        triggers: Sequence[str] = (),
        cache_scope: Hashable = None,
    ) -> GrammarMatcher:
        """A matcher for the grammar, as it stands after the text `prefix` and then the tokens `resume`.

        Setting `cancelled` stops the work at the next of those tokens. With `triggers`, the grammar is lazy. A
        large grammar is kept for other requests of the same `cache_scope`, since an agent sends it with every turn.
        """
        tokenizer = self._answer_tokenizer if grammar.startswith(ANSWER_LARK_PREFIX) else self._tokenizer
        if not tokenizer:
            raise InputError("a grammar needs a model with an end token")
        if cache_scope is not None and len(grammar) > LARGE_GRAMMAR_CHARACTERS:
            matcher = self._cached_matcher(tokenizer, grammar, cache_scope).deep_copy()
        else:
            matcher = self._new_matcher(tokenizer, grammar)
        compiled = GrammarMatcher(matcher, tokenizer)
        if triggers:
            compiled = LazyMatcher(matcher, tokenizer, triggers, self._vocabulary)
        if tokens := [*tokenizer.greedy_tokenize(prefix), *resume]:
            compiled.replay(tokens, cancelled)
        if compiled.error:
            raise InputError(compiled.error)
        return compiled

    def _new_matcher(self, tokenizer: LLTokenizer, grammar: str, _cache_scope: Hashable = None) -> LLMatcher:
        return LLMatcher(tokenizer, self._token_binder.bind(grammar), log_level=0)


def _guidance_tokenizer(vocabulary: Vocabulary, text_controls: set[int]) -> LLTokenizer | None:
    """None for a vocabulary with no end token, under which no grammar could end."""
    if not vocabulary.end_token_ids:
        return None
    wrapper = TokenizerWrapper(_GuidanceVocabulary(vocabulary, text_controls))
    return LLTokenizer(wrapper, eos_token=sorted(vocabulary.end_token_ids))


class _GuidanceVocabulary:
    """A vocabulary as llguidance asks for it. A token that adds no text is special, so no grammar's text matches it."""

    def __init__(self, vocabulary: Vocabulary, text_controls: set[int]) -> None:
        """`text_controls` are the control tokens that are to match their text all the same."""
        end_tokens = vocabulary.end_token_ids
        pieces = list(vocabulary.pieces)
        for token in text_controls:
            pieces[token] = vocabulary.piece(token, special=True)
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece or token in end_tokens]
        self.tokens = list(pieces)
        for token in self.special_token_ids:
            self.tokens[token] = vocabulary.piece(token, True) or b"<%d>" % token
        self.eos_token_id = min(end_tokens)
        self.bos_token_id = vocabulary.bos_id
        self._token_of_byte = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}

    def __call__(self, text: str | bytes) -> list[int]:
        """Tokenize byte by byte. Since no grammar forces tokens, any spelling of the text will do."""
        data = text.encode() if isinstance(text, str) else text
        return [self._token_of_byte[byte] for byte in data if byte in self._token_of_byte]
