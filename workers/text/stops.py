"""Matches stop strings in generated text, which arrives in pieces."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence

from treadle.workers.text.chat.answer_parser import AnswerFormat, AnswerParser


class StopStringMatcher:
    """Passes text through up to the first stop string. It holds text back only while that could be the start of one.

    Stop strings are found by bisecting sorted lists. An automaton would be as quick for each token, but building one
    for hundreds of long stop strings would stall every other stream.
    """

    __slots__ = ("_first_characters", "_held", "_last_characters", "_reversed_stops", "_stops", "matched_stop")

    def __init__(self, stops: Iterable[str]) -> None:
        self.matched_stop: str | None = None  # once it is set, no more text comes out
        self._held = ""
        self._stops = sorted({stop for stop in stops if stop})
        self._first_characters = {stop[0] for stop in self._stops}
        self._last_characters = {stop[-1] for stop in self._stops}
        # A text ends with a stop string if its reverse starts with one of these. None of them is a prefix of another,
        # so a reversed text can start only with the entry that sorts just before it.
        self._reversed_stops: list[str] = []
        for reversed_stop in sorted(stop[::-1] for stop in self._stops):
            if not self._reversed_stops or not reversed_stop.startswith(self._reversed_stops[-1]):
                self._reversed_stops.append(reversed_stop)

    def push(self, new_text: str, last: bool = False, is_exempt: bool = False) -> str:
        """Add text, and return what is now safe to send. With `last`, nothing is held back.

        The start of a text may be exempt, and is then no part of any stop string.
        """
        if self.matched_stop is not None:
            return ""
        if is_exempt:
            return new_text
        text = self._held + new_text
        if not self._last_characters.isdisjoint(new_text) and self._has_stop_ending_in_tail(text, len(new_text)):
            # The earliest stop string wins, and the shortest of those that start together.
            stop_start, self.matched_stop = min((text.find(stop), stop) for stop in self._stops if stop in text)
            self._held = ""
            return text[:stop_start]
        if last or self._first_characters.isdisjoint(text):
            self._held = ""
            return text
        held_start = self._partial_stop_start(text)
        self._held = text[held_start:]
        return text[:held_start]

    def _has_stop_ending_in_tail(self, text: str, tail_characters: int) -> bool:
        """Whether a stop string ends within the last `tail_characters` of the text."""
        backwards = text[::-1]
        for skipped in range(tail_characters):
            if backwards[skipped] in self._last_characters:
                rest = backwards[skipped:]
                candidate = self._reversed_stops[bisect_right(self._reversed_stops, rest) - 1]
                if rest.startswith(candidate):
                    return True
        return False

    def _partial_stop_start(self, text: str) -> int:
        """The first position from which the text could still become a stop string, or else the text's length.

        The text before it is sent, so over a whole stream each position is ruled out only once.
        """
        for start, character in enumerate(text):
            if character in self._first_characters:
                rest = text[start:]
                index = bisect_left(self._stops, rest)
                if index < len(self._stops) and self._stops[index].startswith(rest):
                    return start
        return len(text)


class ReasoningAwareStopMatcher:
    """A `StopStringMatcher` for an answer that may open with reasoning. Stop strings apply only after the reasoning.

    A stop string that holds the closing tag is meant to end the reasoning, so it applies everywhere.
    """

    def __init__(self, stops: Sequence[str], answer_format: AnswerFormat) -> None:
        _, closing_tag = answer_format.reasoning_tags
        self.matched_stop: str | None = None
        self._everywhere = StopStringMatcher(stop for stop in stops if closing_tag in stop)
        self._in_content = StopStringMatcher(stop for stop in stops if closing_tag not in stop)
        self._parser: AnswerParser | None = AnswerParser(answer_format)  # None once the content has begun

    def push(self, new_text: str, last: bool = False, is_exempt: bool = False) -> str:
        """As `StopStringMatcher.push`."""
        if self.matched_stop is not None:
            return ""
        text = self._everywhere.push(new_text, last, is_exempt)
        last = last or self._everywhere.matched_stop is not None
        if self._parser is None:
            reasoning = ""
            content = text
        else:
            parts = self._parser.push(text, last)
            reasoning = "".join(part_text for part, part_text in parts if part != "content")
            content = "".join(part_text for part, part_text in parts if part == "content")
            if content:  # From here on all is content, and so is whatever the parser has held back.
                content += "".join(part_text for _, part_text in self._parser.push("", last=True))
                self._parser = None
        content = self._in_content.push(content, last, is_exempt)
        self.matched_stop = self._in_content.matched_stop or self._everywhere.matched_stop
        return reasoning + content
