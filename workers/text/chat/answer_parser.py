"""Splits a chat's answer into its reasoning, its content and its tool calls, as it streams.

The result is the same however the text is cut into pieces.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from treadle.workers.protocol.reasoning import (
    HARMONY_HEADER_END,
    HARMONY_HEADER_START,
    REASONING_STYLES,
    REASONING_TAGS,
    ReasoningStart,
    ReasoningStyle,
    ReasoningTags,
)
from treadle.workers.text.chat.tool_calls.argument_readers import (
    ArgumentsReader,
    ArgumentTypes,
    arguments_reader,
    find_first,
)
from treadle.workers.text.chat.tool_calls.formats import ToolFormat, matched_tool_name
from treadle.workers.text.chat.tool_calls.spelling import JSON_WHITESPACE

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

_MAX_HEADER_CHARACTERS = 256
_DELETE_WHITESPACE = str.maketrans("", "", JSON_WHITESPACE + "␣")


@dataclass(frozen=True, slots=True)
class AnswerFormat:
    """What an answer may hold, in this order: reasoning, content and tool calls."""

    reasoning_start: ReasoningStart = "maybe"
    reasoning_tags: ReasoningTags = REASONING_TAGS[0]
    tool_format: ToolFormat | None = None
    tool_names: tuple[str, ...] = ()  # of the tools that may be called
    has_content_grammar: bool = False  # If so, calls come in place of the content, and always behind their marker.
    is_continued: bool = False  # The prompt ends within the content, and so has any header that it needs.
    argument_types: Mapping[str, ArgumentTypes] = field(default_factory=dict)  # by tool, for a `TaggedNotation`

    @property
    def style(self) -> ReasoningStyle:
        return REASONING_STYLES[self.reasoning_tags]

    @property
    def content_headers(self) -> tuple[str, ...]:
        """The texts of which one must open the content, if the model has any."""
        return () if self.is_continued else self.style.content_headers

    @property
    def call_format(self) -> ToolFormat | None:
        """The format of its calls, if it may call any tool."""
        return self.tool_format if self.tool_names else None

    @property
    def reasoning_endings(self) -> tuple[str, ...]:
        """The texts that end its reasoning: the closing tag, and for some models the marker of a call."""
        if self.call_format and self.call_format.may_interrupt_reasoning:
            return self.style.closing, self.call_format.marker
        return (self.style.closing,)

    @property
    def markup(self) -> str:
        """All the markup that its parser looks for. A control token in this text must be written out for it."""
        style = self.style
        tags = style.tags if self.reasoning_start != "never" or style.content_headers else ()
        calls = self.tool_format.markup if self.tool_format else ""
        return " ".join([*tags, *style.content_headers, *style.stray_markup, calls])


class AnswerParser:
    """A state machine that parses one answer. It holds text back only until it is certain which part that is."""

    def __init__(self, answer_format: AnswerFormat) -> None:
        self.has_reasoning = answer_format.reasoning_start in ("opened", "begun")
        self._answer_format = answer_format
        self._opening_tag, self._closing_tag = answer_format.reasoning_tags
        self._tool_format = answer_format.call_format
        self._held = ""
        self._has_ended = False
        self._parts: list[tuple[AnswerPart, str]] = []  # what the current `push` will return
        self._started_calls = 0
        self._finished_calls = 0
        self._arguments: ArgumentsReader | None = None  # of the latest call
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

    @property
    def is_rest_content(self) -> bool:
        """Whether `push` would give all further text back at once as content, so that it need not see it."""
        return self._state == self._in_plain_content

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
        delimiter = self._emit_until("reasoning", self._answer_format.reasoning_endings)
        if delimiter is None:
            return None
        if delimiter != self._closing_tag:
            return self._before_call
        self._emit("markup", self._held.index(delimiter) + len(delimiter))
        return self._at_answer_start if self._answer_format.style.content_headers else self._after_reasoning

    def _after_reasoning(self) -> _ParserState | None:
        self._emit("markup", self._leading_whitespace())
        return self._at_content_start if self._held else None

    def _at_content_start(self) -> _ParserState | None:
        """Decide whether a tool call comes at once."""
        tool_format = self._tool_format
        has_grammar = self._answer_format.has_content_grammar
        has_headers = bool(self._answer_format.style.content_headers)
        if tool_format and has_grammar and not has_headers:
            if self._held.startswith(tool_format.marker, self._leading_whitespace()):
                return self._before_call
            return None if self._may_become(tool_format.marker) else self._in_content
        if tool_format and tool_format.is_marker_optional:
            call_start = tool_format.first_call_pattern.match(self._held)
            if call_start and matched_tool_name(call_start) in self._answer_format.tool_names:
                return self._before_call
            if self._may_become_call_prefix(tool_format):
                return None
        return self._at_content_header if has_headers else self._in_content

    def _at_content_header(self) -> _ParserState | None:
        """Pass over the header of a message in Harmony. With no grammar, a model may write one that we do not know."""
        start = self._leading_whitespace()
        if not self._held.startswith(HARMONY_HEADER_START, start):
            return None if self._may_become(HARMONY_HEADER_START) else self._in_content
        end = self._held.find(HARMONY_HEADER_END, start, start + _MAX_HEADER_CHARACTERS)
        if end >= 0:
            self._emit("markup", end + len(HARMONY_HEADER_END))
        elif not self._has_ended and len(self._held) < start + _MAX_HEADER_CHARACTERS:
            return None
        return self._in_content

    def _in_content(self) -> _ParserState | None:
        """Emit content up to the first call or the next message. Under its own grammar, all the rest is content."""
        style = self._answer_format.style
        markers = [self._tool_format.marker, self._tool_format.bare_marker] if self._tool_format else []
        message_ends = [style.closing] if style.content_headers else []
        delimiters = [*filter(None, markers), *style.stray_markup, *message_ends]
        if not delimiters or self._answer_format.has_content_grammar:
            return self._in_plain_content
        delimiter = self._emit_until("content", delimiters)
        if delimiter is None:
            return None
        if delimiter not in (*style.stray_markup, *message_ends):
            return self._before_call
        self._emit("markup", self._held.index(delimiter) + len(delimiter))
        return self._at_answer_start if delimiter in message_ends else self._in_content

    def _in_plain_content(self) -> None:
        self._emit("content", len(self._held))

    def _before_call(self) -> _ParserState | None:
        """Skip to the end of the next call's prefix. The grammar allows only markup on the way."""
        tool_format = self._tool_format
        assert tool_format
        if self._started_calls:
            call_start = tool_format.next_call_pattern.search(self._held)
        else:
            call_start = tool_format.first_call_pattern.match(self._held)
        if call_start is None:
            never_called = self._has_ended and self._started_calls == 0
            return self._in_plain_content if never_called else None
        name = matched_tool_name(call_start)
        self._parts.append(("name", name))
        self._held = self._held[call_start.end() :]
        self._started_calls += 1
        self._arguments = arguments_reader(tool_format.notation, self._answer_format.argument_types.get(name, {}))
        return self._in_arguments

    def _in_arguments(self) -> _ParserState | None:
        assert self._arguments
        if json_text := self._arguments.push(self._held):
            self._parts.append(("arguments", json_text))
        self._held = ""
        if not self._arguments.is_done:
            return None
        self._held = self._arguments.held
        self._finished_calls += 1
        return self._before_call

    # What the states do with the held text.

    def _emit(self, part: AnswerPart, num_characters: int) -> None:
        """Move the start of the held text to the output."""
        if num_characters:
            self._parts.append((part, self._held[:num_characters]))
            self._held = self._held[num_characters:]

    def _emit_until(self, part: AnswerPart, delimiters: Sequence[str]) -> str | None:
        """Emit the text before a delimiter, or before what may become one, but for the white space just before it.

        Returns the delimiter, which is still held, or None if none has come.
        """
        end, delimiter = find_first(self._held, delimiters)
        if delimiter is None and self._has_ended:
            self._emit(part, len(self._held))
        else:
            self._emit(part, len(self._held[:end].rstrip(JSON_WHITESPACE)))
        return delimiter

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
