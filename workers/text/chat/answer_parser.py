"""Splits a chat's answer into its thought, its content and its tool calls, alike however the text arrives."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from treadle.workers.protocol.reasoning import REASONING_TAGS, ReasoningStart, ReasoningTags
from treadle.workers.text.chat.tool_formats import WHITE, ToolFormat

# "markup" is a thought's tags and the white space around them. A "name" begins a call.
AnswerPart = Literal["markup", "reasoning", "content", "name", "arguments"]

_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)
_SQUEEZE = str.maketrans("", "", WHITE)


@dataclass(frozen=True, slots=True)
class AnswerFormat:
    """What an answer may hold: a thought, then content, then calls."""

    thinking: ReasoningStart = "maybe"
    tags: ReasoningTags = REASONING_TAGS[0]
    format: ToolFormat | None = None
    names: tuple[str, ...] = ()  # of the tools that may be called
    constrained: bool = False  # the content follows a grammar, so calls come in its place, and behind their marker


class AnswerParser:
    """Each state takes what it can from the held text, and returns the next state, or None to wait for more."""

    def __init__(self, shape: AnswerFormat) -> None:
        self._shape = shape
        self._format = shape.format if shape.names else None
        self._held = ""
        self._ended = False
        self._parts: list[tuple[AnswerPart, str]] = []
        self._calls = self._finished_calls = self._depth = 0
        self._in_string = False
        self.has_thought = shape.thinking in ("opened", "begun")
        states: dict[ReasoningStart, Callable[[], object]] = {
            "never": self._answer,
            "maybe": self._opening,
            "opened": self._before_thought,
            "begun": self._thought,
        }
        self._state = states[shape.thinking]

    @property
    def called(self) -> bool:
        """There are calls, and none was cut short."""
        return 0 < self._calls == self._finished_calls

    def push(self, text: str, last: bool = False) -> list[tuple[AnswerPart, str]]:
        """What is now certain. With `last`, nothing is held back."""
        self._held += text
        self._ended, self._parts = last, []
        while callable(following := self._state()):
            self._state = following
        return self._parts

    def _take(self, part: AnswerPart, count: int) -> None:
        if count:
            self._parts.append((part, self._held[:count]))
            self._held = self._held[count:]

    def _white(self) -> int:
        return len(self._held) - len(self._held.lstrip(WHITE))

    def _may_become(self, word: str) -> bool:
        return not self._ended and word.startswith(self._held.lstrip(WHITE))

    def _take_before(self, part: AnswerPart, word: str) -> int:
        """Takes all but the word and the white space before it. Returns where it then is, or -1."""
        held = self._held
        if (start := held.find(word)) < 0:
            if self._ended:
                self._take(part, len(held))
                return -1
            starts = range(max(0, len(held) - len(word)), len(held) + 1)
            start = next(each for each in starts if word.startswith(held[each:]))
        self._take(part, len(held[:start].rstrip(WHITE)))
        return self._held.find(word)

    def _opening(self) -> object:
        tag = self._shape.tags[0]
        if self._held.startswith(tag, white := self._white()):
            self._take("markup", white + len(tag))
            self.has_thought = True
            return self._before_thought
        return None if self._may_become(tag) else self._answer

    def _before_thought(self) -> object:
        self._take("markup", self._white())
        return self._thought if self._held else None

    def _thought(self) -> object:
        tag = self._shape.tags[1]
        if (start := self._take_before("reasoning", tag)) < 0:
            return None
        self._take("markup", start + len(tag))
        return self._after_thought

    def _after_thought(self) -> object:
        self._take("markup", self._white())
        return self._answer if self._held else None

    def _answer(self) -> object:
        form, names = self._format, self._shape.names
        if form is None:
            return self._content
        if self._shape.constrained:
            if self._held.startswith(form.marker, self._white()):
                return self._head
            return None if self._may_become(form.marker) else self._content
        if form.bare:
            if (found := form.head.match(self._held, self._white())) and found[found.lastindex or 0] in names:
                return self._head
            squeezed, heads = self._held.translate(_SQUEEZE), [head.translate(_SQUEEZE) for head in form.heads]
            possible = (head.replace("NAME", name).startswith(squeezed) for head in heads for name in names)
            if not self._ended and any(possible):
                return None
        return self._prose

    def _content(self) -> None:
        self._take("content", len(self._held))

    def _prose(self) -> object:
        assert self._format
        return None if self._take_before("content", self._format.marker) < 0 else self._head

    def _head(self) -> object:
        """The grammar allows only markup from here to the next arguments."""
        assert self._format
        if not (found := self._format.head.search(self._held)):
            return self._content if self._ended and not self._calls else None
        self._parts.append(("name", found[found.lastindex or 0]))
        self._held = self._held[found.end() :]
        self._calls += 1
        return self._before_arguments

    def _before_arguments(self) -> object:
        self._held = self._held.lstrip(WHITE)
        return self._arguments if self._held else None

    def _arguments(self) -> object:
        end = len(self._held)
        for found in _STRUCTURE.finditer(self._held):
            if found[0] == "\\" and not self._ended:  # what it escapes is still to come
                end -= 1
            elif found[0] == '"':
                self._in_string = not self._in_string
            elif found[0] in "{}" and not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    self._take("arguments", found.end())
                    self._finished_calls += 1
                    return self._head
        self._take("arguments", end)
        return None
