"""Splits a chat's answer into its reasoning, its content and its tool calls, as it streams.

The result is the same however the text is cut into pieces.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from treadle.workers.protocol.reasoning import REASONING_TAGS, ReasoningStart, ReasoningTags
from treadle.workers.text.chat.tool_formats import JSON_WHITESPACE, ToolFormat, matched_tool_name

# What a stretch of an answer is.
AnswerPart = Literal[
    "markup",  # the reasoning's tags, and the white space around them
    "reasoning",
    "content",
    "name",  # of a tool. It begins a call
    "arguments",  # of the latest call, as JSON text
]

# A state of the parser consumes what it can of the held text. It returns the next state, or None to wait for more text.
_ParserState = Callable[[], "_ParserState | None"]

_JSON_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)  # an escape, a quote or a brace
_DELETE_WHITESPACE = str.maketrans("", "", JSON_WHITESPACE)


@dataclass(frozen=True, slots=True)
class AnswerFormat:
    """What an answer may hold, in this order: reasoning, content and tool calls."""

    reasoning_start: ReasoningStart = "maybe"
    reasoning_tags: ReasoningTags = REASONING_TAGS[0]
    tool_format: ToolFormat | None = None
    tool_names: tuple[str, ...] = ()  # of the tools that may be called
    has_content_grammar: bool = False  # If so, calls come in place of the content, and always behind their marker.


class AnswerParser:
    """A state machine that parses one answer. It holds text back only until it is certain which part that is."""

    def __init__(self, answer_format: AnswerFormat) -> None:
        self.has_reasoning = answer_format.reasoning_start in ("opened", "begun")
        self._answer_format = answer_format
        self._opening_tag, self._closing_tag = answer_format.reasoning_tags
        self._tool_format = answer_format.tool_format if answer_format.tool_names else None
        self._held = ""
        self._has_ended = False
        self._parts: list[tuple[AnswerPart, str]] = []  # what the current `push` will return
        self._started_calls = 0
        self._finished_calls = 0
        self._brace_depth = 0  # within a call's arguments
        self._in_json_string = False
        first_states: dict[ReasoningStart, _ParserState] = {
            "never": self._at_content_start,
            "maybe": self._at_answer_start,
            "opened": self._before_reasoning,
            "begun": self._in_reasoning,
        }
        self._state = first_states[answer_format.reasoning_start]

    @property
    def has_complete_calls(self) -> bool:
        """Whether there are tool calls, and none was cut short."""
        return self._started_calls > 0 and self._finished_calls == self._started_calls

    def push(self, text: str, last: bool = False) -> list[tuple[AnswerPart, str]]:
        """Add text, and return the parts that are now certain. With `last`, nothing is held back."""
        self._held += text
        self._has_ended = last
        self._parts = []
        while next_state := self._state():
            self._state = next_state
        return self._parts

    # The states, in the order in which an answer passes through them.

    def _at_answer_start(self) -> _ParserState | None:
        """Decide whether the answer opens with reasoning."""
        tag_start = self._leading_whitespace()
        if self._held.startswith(self._opening_tag, tag_start):
            self._emit("markup", tag_start + len(self._opening_tag))
            self.has_reasoning = True
            return self._before_reasoning
        return None if self._may_become(self._opening_tag) else self._at_content_start

    def _before_reasoning(self) -> _ParserState | None:
        self._emit("markup", self._leading_whitespace())
        return self._in_reasoning if self._held else None

    def _in_reasoning(self) -> _ParserState | None:
        tag_start = self._emit_until("reasoning", self._closing_tag)
        if tag_start is None:
            return None
        self._emit("markup", tag_start + len(self._closing_tag))
        return self._after_reasoning

    def _after_reasoning(self) -> _ParserState | None:
        self._emit("markup", self._leading_whitespace())
        return self._at_content_start if self._held else None

    def _at_content_start(self) -> _ParserState | None:
        """Decide whether a tool call comes at once, may come after some content, or cannot come."""
        tool_format = self._tool_format
        if tool_format is None:
            return self._in_content
        if self._answer_format.has_content_grammar:
            if self._held.startswith(tool_format.marker, self._leading_whitespace()):
                return self._before_call
            return None if self._may_become(tool_format.marker) else self._in_content
        if tool_format.is_marker_optional:
            call_prefix = tool_format.call_prefix_pattern.match(self._held, self._leading_whitespace())
            if call_prefix and matched_tool_name(call_prefix) in self._answer_format.tool_names:
                return self._before_call
            if self._may_become_call_prefix(tool_format):
                return None
        return self._in_content_before_marker

    def _in_content(self) -> None:
        """All the rest is content."""
        self._emit("content", len(self._held))

    def _in_content_before_marker(self) -> _ParserState | None:
        assert self._tool_format
        marker_start = self._emit_until("content", self._tool_format.marker)
        return None if marker_start is None else self._before_call

    def _before_call(self) -> _ParserState | None:
        """Skip to the end of the next call's prefix. The grammar allows only markup on the way."""
        assert self._tool_format
        call_prefix = self._tool_format.call_prefix_pattern.search(self._held)
        if call_prefix is None:
            never_called = self._has_ended and self._started_calls == 0
            return self._in_content if never_called else None
        self._parts.append(("name", matched_tool_name(call_prefix)))
        self._held = self._held[call_prefix.end() :]
        self._started_calls += 1
        return self._before_arguments

    def _before_arguments(self) -> _ParserState | None:
        self._held = self._held.lstrip(JSON_WHITESPACE)
        return self._in_arguments if self._held else None

    def _in_arguments(self) -> _ParserState | None:
        """Emit the arguments up to the brace that closes their object."""
        certain_characters = len(self._held)
        for match in _JSON_STRUCTURE.finditer(self._held):
            symbol = match[0]
            if symbol == "\\" and not self._has_ended:  # what it escapes is still to come
                certain_characters -= 1
            elif symbol == '"':
                self._in_json_string = not self._in_json_string
            elif symbol in ("{", "}") and not self._in_json_string:
                self._brace_depth += 1 if symbol == "{" else -1
                if self._brace_depth == 0:
                    self._emit("arguments", match.end())
                    self._finished_calls += 1
                    return self._before_call
        self._emit("arguments", certain_characters)
        return None

    # What the states do with the held text.

    def _emit(self, part: AnswerPart, num_characters: int) -> None:
        """Move the start of the held text to the output."""
        if num_characters:
            self._parts.append((part, self._held[:num_characters]))
            self._held = self._held[num_characters:]

    def _emit_until(self, part: AnswerPart, delimiter: str) -> int | None:
        """Emit the text before a delimiter, or before what may become one, but for the white space just before it.

        Returns the delimiter's position in what is still held, or None if it has not come.
        """
        held = self._held
        end = held.find(delimiter)
        if end < 0:
            if self._has_ended:
                self._emit(part, len(held))
                return None
            tail_starts = range(max(0, len(held) - len(delimiter)), len(held) + 1)
            end = next(start for start in tail_starts if delimiter.startswith(held[start:]))
        self._emit(part, len(held[:end].rstrip(JSON_WHITESPACE)))
        position = self._held.find(delimiter)
        return None if position < 0 else position

    def _leading_whitespace(self) -> int:
        """How many characters of white space the held text starts with."""
        return len(self._held) - len(self._held.lstrip(JSON_WHITESPACE))

    def _may_become(self, word: str) -> bool:
        """Whether more text could turn the held text into this word, after any white space."""
        return not self._has_ended and word.startswith(self._held.lstrip(JSON_WHITESPACE))

    def _may_become_call_prefix(self, tool_format: ToolFormat) -> bool:
        """Whether more text could turn the held text into the prefix of a call to one of the tools."""
        if self._has_ended:
            return False
        held = self._held.translate(_DELETE_WHITESPACE)
        prefixes = [prefix.translate(_DELETE_WHITESPACE) for prefix in tool_format.call_prefixes]
        tool_names = self._answer_format.tool_names
        return any(prefix.replace("NAME", name).startswith(held) for prefix in prefixes for name in tool_names)
