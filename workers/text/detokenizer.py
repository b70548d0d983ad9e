"""Generated tokens to text that is safe to send."""

from codecs import utf_8_decode
from collections.abc import Sequence

from treadle.workers.text.chat.answer_parser import AnswerFormat
from treadle.workers.text.stops import AnswerStopFinder, StopFinder
from treadle.workers.text.vocabulary import Vocabulary

_FIRST_MARK = 0xD800  # a lone surrogate, which no decoded text holds


class Detokenizer:
    """Holds text back only while it could be the start of a stop string or of a UTF-8 character.

    A control token adds no text. So that a stop string can still hold one, the search sees a mark in its place.
    """

    __slots__ = ("_finder", "_marks", "_names", "_partial", "_pieces", "_shown", "stopped")

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str],
        shown: Sequence[int] = (),
        stop_controls: Sequence[int] = (),
        reasoning: AnswerFormat | None = None,
    ) -> None:
        """`shown` are control tokens whose text is wanted, and `stop_controls` those whose text is in a stop string.

        With `reasoning`, the stop strings pass over reasoning of that shape.
        """
        self.stopped: str | None = None  # the stop string that matched; nothing more comes out after it
        self._pieces = vocabulary.pieces
        self._shown = {token: vocabulary.piece(token, True) for token in shown}
        self._partial = b""
        hidden = [token for token in stop_controls if token not in self._shown]
        self._marks = {token: chr(code) for code, token in enumerate(hidden, _FIRST_MARK)}
        self._names = {ord(mark): vocabulary.controls[token] for token, mark in self._marks.items()}
        self._finder: StopFinder | AnswerStopFinder | None = None
        if stops:
            both_ways = [*stops, *map(self._marked, stops)] if hidden else stops  # a model may also spell one out
            self._finder = AnswerStopFinder(both_ways, reasoning) if reasoning else StopFinder(both_ways)

    def push(self, token: int) -> str:
        """Add a token, and return the text that is now safe to send."""
        data = self._partial + (self._pieces[token] or self._shown.get(token, b""))
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        if self._finder is None:
            return text
        return self._release(self._finder, text + self._marks.get(token, ""), last=False)

    def flush(self) -> str:
        """Return all that is held, for any kind of ending. A cut character becomes U+FFFD."""
        text, self._partial = self._partial.decode("utf-8", "replace"), b""
        return self._release(self._finder, text, last=True) if self._finder else text

    def _marked(self, stop: str) -> str:
        for code, name in self._names.items():
            stop = stop.replace(name, chr(code))
        return stop

    def _release(self, finder: StopFinder | AnswerStopFinder, new: str, last: bool) -> str:
        text = finder.push(new, last)
        if finder.stopped is not None:
            self.stopped = finder.stopped.translate(self._names)
        return text.translate(dict.fromkeys(self._names)) if self._names else text
