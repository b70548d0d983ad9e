"""The items of a response's output: its reasoning, its message and its calls. Each knows its JSON and its events."""

import json
import re
from dataclasses import dataclass, field
from typing import Literal

from treadle.daemon.chat.answer_reader import arguments_object
from treadle.daemon.dialects.opaque_reasoning import pack_reasoning
from treadle.daemon.dialects.openai.responses.tools import CallType, ResponseTool
from treadle.daemon.fields.json_body import Json

ItemType = Literal["message", "reasoning"] | CallType
Status = Literal["in_progress", "completed", "incomplete"]
ItemEvent = tuple[str, Json]  # an event's type without its "response.", and its members

ID_PREFIXES: dict[ItemType, str] = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
# What the events call each type's text, and its key in the last of them. A search's arguments have no events.
_TEXT_NAMES: dict[ItemType, tuple[str, str]] = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_VALUE_START = re.compile(r'[^:]*:\s*"')
# A JSON string's characters, as far as each is whole. The escape of a high surrogate waits for its pair.
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]++|\\[^u]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}|(?:\\u[0-9a-fA-F]{4}){2})*+')


class _InputDecoder:
    """Takes a custom tool's input out of the arguments `{"input": "..."}`, as their JSON arrives."""

    def __init__(self) -> None:
        self._held = ""
        self._is_in_string = False

    def push(self, json_text: str) -> str:
        self._held += json_text
        if not self._is_in_string:
            start = _VALUE_START.match(self._held)
            if start is None:
                return ""
            self._held = self._held[start.end() :]
            self._is_in_string = True
        whole = _WHOLE_CHARACTERS.match(self._held)
        assert whole
        self._held = self._held[whole.end() :]
        text: str = json.loads(f'"{whole[0]}"')
        return text.encode(errors="replace").decode()  # An escape may name half of a surrogate pair.


@dataclass(slots=True)
class OutputItem:
    """One stretch of an answer. `open`, `add` and `close` return the events that tell a stream of the change."""

    type: ItemType
    id: str
    index: int
    tool: ResponseTool | None = None  # that it calls
    call_id: str = ""
    packs_reasoning: bool = False  # The client asked for `encrypted_content`.
    status: Status = "in_progress"
    _pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments or input
    _input_decoder: _InputDecoder = field(default_factory=_InputDecoder)

    def open(self) -> list[ItemEvent]:
        events: list[ItemEvent] = [("output_item.added", {"output_index": self.index, "item": self.as_json()})]
        if not self.tool:
            events.append(("content_part.added", self._position() | {"part": self._content_part()}))
        return events

    def add(self, text: str) -> list[ItemEvent]:
        if self.type == "custom_tool_call":
            text = self._input_decoder.push(text)
        self._pieces.append(text)
        if not text or self.type not in _TEXT_NAMES:
            return []
        name, _ = _TEXT_NAMES[self.type]
        return [(f"{name}.delta", self._position() | {"delta": text} | self._logprobs())]

    def close(self, status: Status) -> list[ItemEvent]:
        self.status = status
        events: list[ItemEvent] = []
        if self.type in _TEXT_NAMES:
            name, key = _TEXT_NAMES[self.type]
            tool_name: Json = {"name": self.tool.name} if self.tool else {}
            events.append((f"{name}.done", self._position() | tool_name | {key: self._text()} | self._logprobs()))
        if not self.tool:
            events.append(("content_part.done", self._position() | {"part": self._content_part()}))
        return [*events, ("output_item.done", {"output_index": self.index, "item": self.as_json()})]

    def as_json(self) -> Json:
        head: Json = {"type": self.type, "id": self.id, "status": self.status}
        if self.type == "tool_search_call":
            return head | {"call_id": self.call_id, "execution": "client", "arguments": arguments_object(self._text())}
        if self.tool:
            _, key = _TEXT_NAMES[self.type]
            namespace = {"namespace": self.tool.namespace} if self.tool.namespace else {}
            return head | {"call_id": self.call_id, "name": self.tool.name, key: self._text()} | namespace
        is_open = self.status == "in_progress"
        head["content"] = [] if is_open else [self._content_part()]  # In a stream, an event adds the part.
        if self.type == "message":
            return head | {"role": "assistant"}
        packed = {"encrypted_content": pack_reasoning(self._text())} if self.packs_reasoning and not is_open else {}
        return head | {"summary": []} | packed

    def _text(self) -> str:
        return "".join(self._pieces)

    def _position(self) -> Json:
        """The members by which an event names the item's text."""
        return {"item_id": self.id, "output_index": self.index} | ({} if self.tool else {"content_index": 0})

    def _logprobs(self) -> Json:
        """A member that the API requires beside a message's text."""
        return {"logprobs": []} if self.type == "message" else {}

    def _content_part(self) -> Json:
        name, _ = _TEXT_NAMES[self.type]
        annotations: Json = {"annotations": []} if self.type == "message" else {}
        return {"type": name, "text": self._text()} | annotations | self._logprobs()
