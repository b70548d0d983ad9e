"""Reads a chat's generated text as typed deltas: reasoning, content and tool calls."""

import secrets
import string
from bisect import bisect_left
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

from pydantic_core import from_json

from treadle.daemon.chat.answer_format import ExpectedAnswer
from treadle.daemon.fields.json_body import Json
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.settings.request_defaults import ReasoningFormat
from treadle.workers.text.chat.answer_parser import AnswerParser, AnswerPart

# Nine letters and digits are the one kind of id that every template takes back.
CALL_ID_CHARACTERS = 9

Channel = Literal["reasoning", "content"]

_APART: dict[AnswerPart, tuple[Channel, ...]] = {"markup": (), "reasoning": ("reasoning",), "content": ("content",)}
# For each reasoning format, the channels that get each part of the text. Markup is the reasoning's tags.
_CHANNELS: dict[ReasoningFormat, dict[AnswerPart, tuple[Channel, ...]]] = {
    "auto": _APART,
    "none": _APART | {"markup": ("content",), "reasoning": ("content",)},
    "deepseek": _APART,
    "deepseek-legacy": _APART | {"markup": ("content",), "reasoning": ("reasoning", "content")},
}


@dataclass(slots=True)
class TextDelta:
    """More text, which belongs to one channel or to both."""

    text: str
    channels: tuple[Channel, ...]


@dataclass(slots=True)
class ToolCallStart:
    index: int  # among the answer's calls
    id: str
    name: str


@dataclass(slots=True)
class ArgumentsDelta:
    """More of the JSON text of a call's arguments."""

    index: int
    text: str


AnswerDelta = TextDelta | ToolCallStart | ArgumentsDelta


class AnswerReader:
    """Reads one answer. The deltas add up to the same however its text arrives."""

    def __init__(self, expected: ExpectedAnswer, includes_reasoning: bool = True) -> None:
        self._parser = AnswerParser(expected.format)
        self._reasoning_endings = [ending.encode() for ending in expected.format.reasoning_endings]
        self._channels = _CHANNELS[expected.reasoning_format]
        if not includes_reasoning:
            self._channels = self._channels | {"markup": (), "reasoning": ()}
        self._calls = 0

    @property
    def has_complete_calls(self) -> bool:
        """Whether the answer calls tools, and no call was cut short."""
        return self._parser.has_complete_calls

    @property
    def is_rest_content(self) -> bool:
        """Whether all further text is content, whatever it holds."""
        return self._parser.is_rest_content

    def read(self, text: str, is_last: bool = False) -> list[AnswerDelta]:
        """The deltas that are certain after this much more text. With `is_last`, nothing is held back."""
        deltas: list[AnswerDelta] = []
        for part, part_text in self._parser.push(text, is_last):
            if part == "name":
                deltas.append(ToolCallStart(self._calls, _new_call_id(), part_text))
                self._calls += 1
            elif part == "arguments":
                deltas.append(ArgumentsDelta(self._calls - 1, part_text))
            elif channels := self._channels[part]:
                deltas.append(TextDelta(part_text, channels))
        return deltas

    def count_reasoning_tokens(self, tokens: tuple[int, ...], model: ServedModel) -> int:
        """How many of the answer's tokens its reasoning took, with its tags. The answer must have been read."""
        if not self._parser.has_reasoning:
            return 0
        vocabulary = model.tokenizer.vocabulary
        pieces = [vocabulary.pieces[token] or model.token_bytes(token) for token in tokens]
        text = b"".join(pieces)
        ends = [text.index(ending) + len(ending) for ending in self._reasoning_endings if ending in text]
        if not ends:
            return len(tokens)
        token_ends = list(accumulate(map(len, pieces)))
        return 1 + bisect_left(token_ends, min(ends))


def arguments_object(text: str) -> Json:
    """A call's arguments as an object. Of a call that was cut short, it has what came, less an unfinished string."""
    return dict(from_json(text, allow_partial=True)) if text else {}


def _new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_CHARACTERS))
