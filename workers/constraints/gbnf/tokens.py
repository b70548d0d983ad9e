"""Carries a grammar's token references from the daemon, which checks it with no vocabulary, to a worker, which has one.

Each reference is a Lark rule on a line of its own. Its body is a placeholder, and its comment says what is meant.
"""

import json
import re
from functools import cached_property

from treadle.workers.constraints.gbnf.expressions import TokenReference
from treadle.workers.protocol.errors import InputError
from treadle.workers.text.vocabulary import Vocabulary

_MARKER = "<[0]> // token reference "
# No string or schema in Lark holds a bare line break, so only a definition can match.
_DEFINITION = re.compile(
    rf"^(?P<rule>token_\d+): {re.escape(_MARKER)}on line (?P<line>\d+): (?P<negation>!?)(?P<token>.+)$", re.MULTILINE
)


def token_placeholder(reference: TokenReference) -> str:
    """The body of the Lark rule for a reference."""
    negation = "!" if reference.is_negated else ""
    return f"{_MARKER}on line {reference.line}: {negation}{json.dumps(reference.token)}"


def referenced_tokens(lark: str) -> set[int | str]:
    """The ids and texts of the tokens that a translated grammar refers to."""
    return {json.loads(definition["token"]) for definition in _DEFINITION.finditer(lark)}


class TokenBinder:
    """Replaces the placeholders in grammars with the tokens of one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def bind(self, lark: str) -> str:
        """The grammar as llguidance can follow it. Raises `InputError` for a token that the model lacks."""
        if _MARKER not in lark:
            return lark
        named_ids = {self._token_id(definition) for definition in _DEFINITION.finditer(lark)}
        end_ids = self._vocabulary.end_token_ids
        unnamed = f"<[^{','.join(map(str, sorted(named_ids | end_ids)))}]>"

        def bound_definition(definition: re.Match[str]) -> str:
            token = self._token_id(definition)
            if not definition["negation"]:
                return f"{definition['rule']}: <[{token}]>"
            # llguidance follows only the first set that holds a token, so the sets must be equal or disjoint.
            others = (f"<[{other}]>" for other in sorted(named_ids - end_ids - {token}))
            return f"{definition['rule']}: {' | '.join([unnamed, *others])}"

        return _DEFINITION.sub(bound_definition, lark)

    def _token_id(self, definition: re.Match[str]) -> int:
        token: int | str = json.loads(definition["token"])
        if isinstance(token, int):
            if token < self._vocabulary.size:
                return token
            fault = f"the token id {token} is outside the vocabulary of {self._vocabulary.size} tokens"
        elif token in self._ids_by_text:
            return self._ids_by_text[token]
        else:
            fault = f"{token[:80]!r} is not one token of this model"
        raise InputError(f"the grammar is not valid: line {definition['line']}: {fault}")

    @cached_property
    def _ids_by_text(self) -> dict[str, int]:
        """The tokens that GBNF can name by their text, which is those in angle brackets."""
        pieces = enumerate(self._vocabulary.pieces)
        ordinary = {piece.decode(errors="replace"): token for token, piece in pieces if piece.startswith(b"<")}
        return ordinary | {text: token for token, text in self._vocabulary.control_tokens.items()}
