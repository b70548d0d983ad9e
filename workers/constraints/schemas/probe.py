"""Asks llguidance what an expression in Lark matches."""

from functools import cache, lru_cache

from llguidance import LLMatcher, LLTokenizer

# The sandbox outlives a request, so what it caches must not use up the memory that the next request needs.
_CACHED_ANSWERS = 1024
_MAX_CACHED_CHARACTERS = 1 << 14


@cache
def byte_tokenizer() -> LLTokenizer:
    """A tokenizer whose token ids are the bytes."""
    return LLTokenizer("byte")


def first_bytes(lexeme: str) -> frozenset[int]:
    """The bytes that a match can begin with. There are none if the lexeme is not valid, is too complex, or is empty."""
    is_short = len(lexeme) <= _MAX_CACHED_CHARACTERS
    return _cached_first_bytes(lexeme) if is_short else _first_bytes(lexeme)


def matches(lexeme: str, text: str) -> bool:
    matcher = _compiled(lexeme).deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def is_valid_rule(expression: str) -> bool:
    return not LLMatcher.validate_grammar(f"start: {expression}")


def _first_bytes(lexeme: str) -> frozenset[int]:
    matcher = _matcher(lexeme)
    biases = matcher.compute_logit_bias()
    return frozenset() if matcher.is_error() else frozenset(byte for byte in range(256) if biases[byte])


def _matcher(lexeme: str) -> LLMatcher:
    return LLMatcher(byte_tokenizer(), f'start: IT\nIT: {lexeme}\n%llguidance {{"no_forcing": true}}', log_level=0)


_cached_first_bytes = lru_cache(_CACHED_ANSWERS)(_first_bytes)
_compiled = lru_cache(maxsize=4)(_matcher)  # One lexeme is tried on many texts in a row.
