"""Grammars, through llguidance: checking them at the door, and following them on a worker."""

import json
import re
from collections.abc import Sequence
from typing import Any, Literal

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from treadle.kernels.backend import Ints
from treadle.workers.errors import InputError
from treadle.workers.text.vocabulary import Vocabulary

MAX_CAUSE_CHARACTERS = 400
# Where a grammar leaves one way on, llguidance would insist on one spelling of it in tokens. We let the model choose.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# Unbounded white space lets a small model fill its whole answer with it.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,24}"}
# A comment, a string, a regular expression, or a name: rules have small letters, and lexemes capitals.
_LARK_WORD = re.compile(r"""//.*|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/|%?\w+""")


def check_grammar(kind: Literal["gbnf", "regex", "json_schema"], source: Any) -> str:
    """Returns `Request.grammar`. Raises `InputError`, which says where the source is wrong."""
    try:
        if kind == "json_schema":
            lark = f"start: %json {json.dumps({**source, 'x-guidance': _JSON_OPTIONS})}"
        elif kind == "regex":
            lark = json.loads(LLMatcher.grammar_from_regex(source))["grammars"][0]["lark_grammar"]
        else:
            lark = source if is_lark_syntax(source) else _mended(gbnf_to_lark(source))
    except Exception as error:  # The converter raises plain exceptions, and recurses.
        raise InputError(_one_line(str(error))) from None
    grammar = LLMatcher.grammar_from_lark(f"{lark}\n{_OPTIONS}")
    if cause := LLMatcher.validate_grammar(grammar):
        raise InputError(_one_line(cause))
    return grammar


def _mended(lark: str) -> str:
    """Closes two gaps between GBNF and its translation.

    A dot matches a newline too. And since lexemes are greedy, a grammar with no recursion becomes a single one.
    """
    lark = _LARK_WORD.sub(lambda word: "/(?s:.)/" if word[0] == "/./" else word[0], lark)
    if [word for word in _LARK_WORD.findall(lark) if word[0].islower()] != ["start"]:
        return lark
    return _LARK_WORD.sub(lambda word: "start: WHOLE_ANSWER_\nWHOLE_ANSWER_" if word[0] == "start" else word[0], lark)


def _one_line(cause: str) -> str:
    return " ".join(cause.split())[:MAX_CAUSE_CHARACTERS]


class Grammar:
    """A `Constraint`."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def error(self) -> str:
        return f"the grammar failed: {_one_line(self._matcher.get_error())}" if self._matcher.is_error() else ""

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

    def compile(self, grammar: str, resume: Sequence[int]) -> Grammar:
        if not self._tokenizer:
            raise InputError("a grammar needs a model with an end token")
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.consume_tokens(list(resume))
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
