"""Tries the grammars of JSON schemas with no model: on given texts, and by random walks over their masks."""

import json
import random

from llguidance import LLMatcher, LLTokenizer

from treadle.workers.constraints.translator import grammar_from_lark, translate

BYTES = LLTokenizer("byte")
_PUNCTUATION = b',:@.-/>"]}'
_LONG_WALK_BYTES = 100
_MAX_WALK_BYTES = 5000


def response_grammar(schema, strict=True):
    """The grammar of a response format, and the complaint about it."""
    return translate("strict_json_schema" if strict else "json_schema", schema)


def tool_grammar(schema, strict=True):
    """The grammar of a tool's arguments, and the complaint about them."""
    rules, complaint = translate("arguments", [None, {"it": (schema | {"type": "object"}, strict, None)}])
    return ("", complaint) if complaint else (grammar_from_lark(f"start: {json.loads(rules)['it'][0]}"), "")


class Language:
    """The texts that a translation allows."""

    def __init__(self, translation):
        grammar, complaint = translation
        assert not complaint, complaint
        self._start = LLMatcher(BYTES, grammar, log_level=0)
        assert not self._start.is_error(), self._start.get_error()

    def __contains__(self, text):
        matcher = self._start.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    def walks(self, count):
        return [self._walk(random.Random(seed)) for seed in range(count)]

    def _walk(self, chance):
        """A text of random allowed bytes. It grows keener to close as it goes, so that it ends."""
        matcher = self._start.deep_copy()
        text = bytearray()
        while len(text) < _MAX_WALK_BYTES:
            biases = matcher.compute_logit_bias()
            assert not matcher.is_error(), (text, matcher.get_error())
            allowed = [byte for byte in range(255) if biases[byte]]
            if matcher.is_accepting() and (not allowed or chance.random() < 0.1):
                return text.decode()
            closers = [byte for byte in b'"]}' if biases[byte]]
            punctuation = [byte for byte in _PUNCTUATION if biases[byte]]
            if closers and chance.random() < min(len(text) / _LONG_WALK_BYTES, 0.5):
                allowed = closers[:1] if chance.random() < 0.5 else closers
            elif punctuation and chance.random() < 0.3:
                allowed = punctuation
            text.append(chance.choice(allowed))
            matcher.consume_token(text[-1])
        raise AssertionError(f"the walk does not end: {text[:200]}")
