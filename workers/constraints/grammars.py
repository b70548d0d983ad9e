"""Follows grammars on a worker, through llguidance. translator.py has checked them."""

from collections.abc import Sequence

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from treadle.kernels.backend import Ints
from treadle.workers.constraints.translator import tidy_cause
from treadle.workers.protocol.errors import InputError
from treadle.workers.text.vocabulary import Vocabulary


class Grammar:
    """A `Constraint`."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def error(self) -> str:
        return f"the grammar failed: {tidy_cause(self._matcher.get_error())}" if self._matcher.is_error() else ""

    def fill(self, allowed: Ints) -> None:
        self._matcher.unsafe_compute_mask_ptr(allowed.ctypes.data, allowed.nbytes)
        if self._matcher.is_error():
            allowed[:] = 0

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    def rewind(self, count: int) -> None:
        self._matcher.rollback(count)


class Grammars:
    """Compiles grammars for one vocabulary. That takes no GIL, so another thread can do it while steps go on."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        ends = sorted(vocabulary.end_tokens)
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Pieces(vocabulary)), eos_token=ends) if ends else None

    def compile(self, grammar: str, resume: Sequence[int], prefix: str = "") -> Grammar:
        """The grammar as it stands after the text `prefix` and then the tokens `resume`."""
        if not self._tokenizer:
            raise InputError("a grammar needs a model with an end token")
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.consume_tokens([*self._tokenizer.greedy_tokenize(prefix), *resume])
        compiled = Grammar(matcher)
        if compiled.error:
            raise InputError(compiled.error)
        return compiled


class _Pieces:
    """A vocabulary as llguidance asks for it. A token that adds no text is special, so no grammar's text matches it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        ends = vocabulary.end_tokens
        self.special_token_ids = [id for id, piece in enumerate(vocabulary.pieces) if not piece or id in ends]
        self.tokens = list(vocabulary.pieces)
        for id in self.special_token_ids:
            self.tokens[id] = vocabulary.piece(id, True) or b"<%d>" % id
        self.eos_token_id, self.bos_token_id = min(ends), vocabulary.bos
        self._bytes = {piece[0]: id for id, piece in enumerate(vocabulary.pieces) if len(piece) == 1}

    def __call__(self, text: str | bytes) -> list[int]:
        """With nothing forced, any spelling will do."""
        return [self._bytes[byte] for byte in (text.encode() if isinstance(text, str) else text) if byte in self._bytes]
