"""Compiles grammars on a worker and follows them token by token, through llguidance. translator.py has checked them.

None of this may hold the GIL for long, since the engine's thread needs it. llguidance releases it to compile a grammar
and to make a mask, but not to consume a token, which can take an ambiguous grammar many milliseconds.
"""

from collections.abc import Iterable, Sequence
from concurrent.futures import CancelledError
from threading import Event
from time import thread_time

from llguidance import LLExecutor, LLMatcher, LLTokenizer, TokenizerWrapper

from treadle.kernels.tensors import Ints
from treadle.workers.constraints.gbnf.tokens import TokenBinder
from treadle.workers.constraints.translator import tidy_error
from treadle.workers.protocol.errors import InputError
from treadle.workers.text.vocabulary import Vocabulary

# A mask that takes less CPU time than this counts as quick. A JSON schema's masks take about a tenth of this.
QUICK_MASK_SECONDS = 0.001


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


class GrammarMatcherFactory:
    """Compiles grammars for one vocabulary. Compiling releases the GIL, so it can run on a thread beside the steps."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._token_binder = TokenBinder(vocabulary)
        self._tokenizer: LLTokenizer | None = None
        if vocabulary.end_token_ids:
            wrapper = TokenizerWrapper(_GuidanceVocabulary(vocabulary))
            self._tokenizer = LLTokenizer(wrapper, eos_token=sorted(vocabulary.end_token_ids))

    def compile(
        self, grammar: str, resume: Sequence[int], prefix: str = "", cancelled: Event | None = None
    ) -> GrammarMatcher:
        """A matcher for the grammar, as it stands after the text `prefix` and then the tokens `resume`.

        Setting `cancelled` stops the work at the next of those tokens.
        """
        if not self._tokenizer:
            raise InputError("a grammar needs a model with an end token")
        matcher = LLMatcher(self._tokenizer, self._token_binder.bind(grammar), log_level=0)
        compiled = GrammarMatcher(matcher, self._tokenizer)
        if tokens := [*self._tokenizer.greedy_tokenize(prefix), *resume]:
            compiled.replay(tokens, cancelled)
        if compiled.error:
            raise InputError(compiled.error)
        return compiled


class _GuidanceVocabulary:
    """A vocabulary as llguidance asks for it. A token that adds no text is special, so no grammar's text matches it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        end_tokens = vocabulary.end_token_ids
        pieces = vocabulary.pieces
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
