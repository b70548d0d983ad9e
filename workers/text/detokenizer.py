"""Turns generated tokens into text that is safe to send, one token at a time."""

from codecs import utf_8_decode
from collections.abc import Sequence

from treadle.workers.text.chat.answer_parser import AnswerFormat
from treadle.workers.text.stops import ReasoningAwareStopMatcher, StopStringMatcher
from treadle.workers.text.vocabulary import Vocabulary

_FIRST_PLACEHOLDER = 0xD800  # a lone surrogate, which no decoded text holds


class Detokenizer:
    """Decodes one sequence's tokens as they come, and ends its text at the first stop string.

    It holds text back only while that could be the start of a stop string or of a UTF-8 character.

    A control token adds no text. So that a stop string can still hold one, the matcher is given a placeholder
    character for it, which is removed again from what comes out.
    """

    __slots__ = (
        "_control_texts",
        "_exempt_tokens",
        "_partial_character",
        "_pieces",
        "_placeholders",
        "_shown_pieces",
        "_stop_matcher",
        "matched_stop",
    )

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str],
        shown: Sequence[int] = (),
        stop_controls: Sequence[int] = (),
        reasoning: AnswerFormat | None = None,
        exempt_tokens: int = 0,
    ) -> None:
        """`shown` are control tokens whose text is wanted, and `stop_controls` those whose text is in a stop string.

        With `reasoning`, stop strings do not apply within reasoning of that format. Nor do they apply to the first
        `exempt_tokens` tokens.
        """
        self.matched_stop: str | None = None  # the stop string that matched; no more text comes out after it
        self._pieces = vocabulary.pieces
        self._shown_pieces = {token: vocabulary.piece(token, special=True) for token in shown}
        self._partial_character = b""
        self._exempt_tokens = exempt_tokens  # that are still to come

        hidden_controls = [token for token in stop_controls if token not in self._shown_pieces]
        self._placeholders = {token: chr(code) for code, token in enumerate(hidden_controls, _FIRST_PLACEHOLDER)}
        # A table for `str.translate`, from each placeholder to the text of its control token.
        self._control_texts = {
            ord(placeholder): vocabulary.control_tokens[token] for token, placeholder in self._placeholders.items()
        }

        self._stop_matcher: StopStringMatcher | ReasoningAwareStopMatcher | None = None
        if stops:
            if hidden_controls:
                # Both spellings are matched, since a model may also write a control token's text in plain tokens.
                stops = [*stops, *map(self._with_placeholders, stops)]
            self._stop_matcher = ReasoningAwareStopMatcher(stops, reasoning) if reasoning else StopStringMatcher(stops)

    def push(self, token: int) -> str:
        """Add a token, and return the text that is now safe to send."""
        piece = self._pieces[token] or self._shown_pieces.get(token, b"")
        data = self._partial_character + piece
        text, decoded_bytes = utf_8_decode(data, "replace", False)
        self._partial_character = data[decoded_bytes:]
        if self._stop_matcher is None:
            return text
        return self._match_stops(self._stop_matcher, text + self._placeholders.get(token, ""), last=False)

    def flush(self) -> str:
        """Return all the text that is held back, however the sequence ended. A cut character becomes U+FFFD."""
        text = self._partial_character.decode("utf-8", "replace")
        self._partial_character = b""
        if self._stop_matcher is None:
            return text
        return self._match_stops(self._stop_matcher, text, last=True)

    def _with_placeholders(self, stop: str) -> str:
        for code, control_text in self._control_texts.items():
            stop = stop.replace(control_text, chr(code))
        return stop

    def _match_stops(self, matcher: StopStringMatcher | ReasoningAwareStopMatcher, new_text: str, last: bool) -> str:
        """Pass text through the matcher, and return what it lets out, without placeholders."""
        text = matcher.push(new_text, last, self._exempt_tokens > 0)
        self._exempt_tokens -= 1
        if matcher.matched_stop is not None:
            self.matched_stop = matcher.matched_stop.translate(self._control_texts)
        if self._control_texts:
            return text.translate(dict.fromkeys(self._control_texts))  # None deletes a character
        return text
