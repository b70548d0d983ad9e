"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

from treadle.workers.text.chat.answer_parser import AnswerFormat, AnswerParser


class StopFinder:
    """Holds text back only while it could be the start of a stop string.

    Stops are found by bisecting sorted lists. An automaton would be as quick for each token, but building one for
    hundreds of long stops would stall every other stream.
    """

    __slots__ = ("_firsts", "_held", "_lasts", "_reversed", "_stops", "stopped")

    def __init__(self, stops: Iterable[str]) -> None:
        self.stopped: str | None = None  # the stop string that matched; nothing more comes out after it
        self._held = ""
        self._stops = sorted({stop for stop in stops if stop})
        self._firsts = {stop[0] for stop in self._stops}
        self._lasts = {stop[-1] for stop in self._stops}
        # With none a prefix of another, the only one that can start a string is its neighbour in the order.
        self._reversed: list[str] = []
        for stop in sorted(stop[::-1] for stop in self._stops):
            if not (self._reversed and stop.startswith(self._reversed[-1])):
                self._reversed.append(stop)

    def push(self, new: str, last: bool = False) -> str:
        """Add text, and return what is now safe to send. With `last`, nothing is held back."""
        if self.stopped is not None:
            return ""
        text = self._held + new
        if not self._lasts.isdisjoint(new) and self._stop_ends_in_last(len(new), text):
            start, self.stopped = min((at, stop) for stop in self._stops if (at := text.find(stop)) >= 0)
            self._held = ""
            return text[:start]
        start = len(text) if last or self._firsts.isdisjoint(text) else self._first_possible_start(text)
        self._held = text[start:]
        return text[:start]

    def _stop_ends_in_last(self, count: int, text: str) -> bool:
        backwards = text[::-1]
        for skip in range(count):
            if backwards[skip] in self._lasts:
                rest = backwards[skip:]
                if rest.startswith(self._reversed[bisect_right(self._reversed, rest) - 1]):
                    return True
        return False

    def _first_possible_start(self, text: str) -> int:
        """A position that fails here is sent, so over a whole stream each is ruled out once."""
        for start, character in enumerate(text):
            if character in self._firsts:
                rest = text[start:]
                index = bisect_left(self._stops, rest)
                if index < len(self._stops) and self._stops[index].startswith(rest):
                    return start
        return len(text)


class AnswerStopFinder:
    """A `StopFinder` for a reply that may open with reasoning. Stop strings apply only to the answer after it.

    One that holds the closing tag is meant to end the reasoning, so it applies everywhere.
    """

    def __init__(self, stops: Sequence[str], shape: AnswerFormat) -> None:
        closing_tag = shape.tags[1]
        self.stopped: str | None = None
        self._everywhere = StopFinder(stop for stop in stops if closing_tag in stop)
        self._in_answer = StopFinder(stop for stop in stops if closing_tag not in stop)
        self._reader: AnswerParser | None = AnswerParser(shape)  # until the answer has begun

    def push(self, new: str, last: bool = False) -> str:
        if self.stopped is not None:
            return ""
        text = self._everywhere.push(new, last)
        last = last or self._everywhere.stopped is not None
        reasoning, answer = "", text
        if self._reader:
            parts = self._reader.push(text, last)
            reasoning = "".join(words for part, words in parts if part != "content")
            answer = "".join(words for part, words in parts if part == "content")
            if answer:
                self._reader = None
        answer = self._in_answer.push(answer, last)
        self.stopped = self._in_answer.stopped or self._everywhere.stopped
        return reasoning + answer
