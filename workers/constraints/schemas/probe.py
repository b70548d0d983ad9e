"""Asks llguidance what an expression in Lark matches."""

from functools import cache, lru_cache

from llguidance import LLMatcher, LLTokenizer

_CACHED_ANSWERS = 1024


@cache
def byte_tokenizer() -> LLTokenizer:
    """A tokenizer whose token ids are the bytes."""
    return LLTokenizer("byte")


@lru_cache(_CACHED_ANSWERS)
def first_bytes(lexeme: str) -> frozenset[int]:
    """The bytes that a match can begin with. There are none if the lexeme is not valid, is too complex, or is empty."""
    matcher = _matcher(lexeme)
    biases = matcher.compute_logit_bias()
    return frozenset() if matcher.is_error() else frozenset(byte for byte in range(256) if biases[byte])


def matches(lexeme: str, text: str) -> bool:
    matcher = _compiled(lexeme).deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def is_valid_rule(expression: str) -> bool:
    return not LLMatcher.validate_grammar(f"start: {expression}")


def _matcher(lexeme: str) -> LLMatcher:
    return LLMatcher(byte_tokenizer(), f'start: IT\nIT: {lexeme}\n%llguidance {{"no_forcing": true}}', log_level=0)


_compiled = lru_cache(maxsize=8)(_matcher)  # One lexeme is tried on many texts in a row.
