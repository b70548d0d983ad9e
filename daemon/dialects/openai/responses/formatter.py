"""Formats the reply to /v1/responses. A whole reply is the one that a stream of it would end with."""

import itertools
import secrets
import time
from dataclasses import dataclass, field
from typing import Literal

from treadle.daemon.chat.answer_format import ExpectedAnswer
from treadle.daemon.chat.answer_reader import AnswerDelta, AnswerReader, TextDelta, ToolCallStart
from treadle.daemon.chat.prompt import ChatPrompt
from treadle.daemon.chat.tools import ToolChoice
from treadle.daemon.fields.json_body import Json
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.responses import dump_plain
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.workers.protocol.events import GenerationEvent

ItemType = Literal["message", "reasoning", "function_call"]
Status = Literal["in_progress", "completed", "incomplete"]

_ID_PREFIXES: dict[ItemType, str] = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
# What the events call each type's text.
_TEXT_NAMES: dict[ItemType, str] = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
}


@dataclass(slots=True)
class _OutputItem:
    """One stretch of an answer: its reasoning, its text, or a call."""

    type: ItemType
    id: str
    index: int
    call: ToolCallStart | None = None
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    status: Status = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def position(self) -> Json:
        """The members by which an event names the item's text."""
        return {"item_id": self.id, "output_index": self.index} | ({} if self.call else {"content_index": 0})

    @property
    def logprobs(self) -> Json:
        """A member that the API requires beside a message's text."""
        return {"logprobs": []} if self.type == "message" else {}

    def content_part(self) -> Json:
        annotations: Json = {"annotations": []} if self.type == "message" else {}
        return {"type": _TEXT_NAMES[self.type], "text": self.text} | annotations | self.logprobs

    def as_json(self) -> Json:
        head: Json = {"type": self.type, "id": self.id, "status": self.status}
        if self.call:
            return head | {"call_id": self.call.id, "name": self.call.name, "arguments": self.text}
        content = [] if self.status == "in_progress" else [self.content_part()]  # In a stream, an event adds the part.
        own_members: Json = {"role": "assistant"} if self.type == "message" else {"summary": []}
        return head | {"content": content} | own_members


class ResponseFormatter:
    """The `ReplyFormatter` of /v1/responses. Only the last of its items is ever in progress."""

    def __init__(self, model: ServedModel, chat: ChatPrompt, expected: ExpectedAnswer) -> None:
        self._model = model
        self._reader = AnswerReader(expected)
        self._items: list[_OutputItem] = []
        self._sequence_numbers = itertools.count()
        self._head = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "store": False,
            "error": None,
            "parallel_tool_calls": chat.parallel_tool_calls is not False,
            "tool_choice": _describe_tool_choice(chat.tool_choice),
            "tools": tuple(
                {"type": "function", **tool.for_template()["function"], "strict": tool.is_strict} for tool in chat.tools
            ),
        }

    def whole_reply(self, answers: list[Answer]) -> Json:
        (answer,) = answers
        self._read(answer.event.text)
        self._finish(answer)
        return self._finished_response(answer)

    def stream_start(self) -> str:
        response = self._head | {"status": "in_progress", "output": [], "incomplete_details": None, "usage": None}
        return self._event("created", {"response": response}) + self._event("in_progress", {"response": response})

    def stream_event(self, index: int, event: GenerationEvent) -> str:
        return self._read(event.text)

    def stream_finish(self, answer: Answer) -> str:
        events = self._finish(answer)
        return events + self._event(_status_of(answer), {"response": self._finished_response(answer)})

    def stream_end(self, answers: list[Answer]) -> str:
        return ""

    def _read(self, text: str, is_last: bool = False) -> str:
        """Add generated text to the items. Like the next four methods, it returns the events that tell of that."""
        return "".join([self._add(delta) for delta in self._reader.read(text, is_last)])

    def _add(self, delta: AnswerDelta) -> str:
        if isinstance(delta, ToolCallStart):
            return self._open_item("function_call", delta)
        events = ""
        if isinstance(delta, TextDelta):
            item_type: ItemType = "message" if "content" in delta.channels else "reasoning"
            if not self._items or self._items[-1].type != item_type:
                events = self._open_item(item_type)
        item = self._items[-1]
        item.pieces.append(delta.text)
        members = item.position | {"delta": delta.text} | item.logprobs
        return events + self._event(f"{_TEXT_NAMES[item.type]}.delta", members)

    def _open_item(self, item_type: ItemType, call: ToolCallStart | None = None) -> str:
        events = self._close_item("completed") if self._items else ""
        item = _OutputItem(item_type, _new_id(_ID_PREFIXES[item_type]), len(self._items), call)
        self._items.append(item)
        events += self._event("output_item.added", {"output_index": item.index, "item": item.as_json()})
        if not call:
            events += self._event("content_part.added", item.position | {"part": item.content_part()})
        return events

    def _close_item(self, status: Status) -> str:
        item = self._items[-1]
        item.status = status
        text = {"name": item.call.name, "arguments": item.text} if item.call else {"text": item.text}
        events = self._event(f"{_TEXT_NAMES[item.type]}.done", item.position | text | item.logprobs)
        if not item.call:
            events += self._event("content_part.done", item.position | {"part": item.content_part()})
        return events + self._event("output_item.done", {"output_index": item.index, "item": item.as_json()})

    def _finish(self, answer: Answer) -> str:
        events = self._read("", is_last=True)
        if not self._items:  # Clients expect a message, however empty.
            events += self._open_item("message")
        return events + self._close_item(_status_of(answer))

    def _event(self, name: str, members: Json) -> str:
        data = {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers)} | members
        return f"event: response.{name}\ndata: {dump_plain(data)}\n\n"

    def _finished_response(self, answer: Answer) -> Json:
        status = _status_of(answer)
        input_tokens = len(answer.request.prompt)
        output_tokens = len(answer.event.tokens)
        reasoning_tokens = self._reader.count_reasoning_tokens(answer.event.tokens, self._model)
        return self._head | {
            "status": status,
            "output": [item.as_json() for item in self._items],
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": input_tokens,
                "input_tokens_details": {"cached_tokens": answer.finish.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": output_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                "total_tokens": input_tokens + output_tokens,
            },
        }


def _status_of(answer: Answer) -> Status:
    return "incomplete" if answer.finish.reason == "length" else "completed"


def _describe_tool_choice(choice: ToolChoice) -> Json | str:
    mode = "required" if choice.is_required else "auto"
    if choice.names is None:
        return mode
    if not choice.names:
        return "none"
    named: list[Json] = [{"type": "function", "name": name} for name in choice.names]
    return named[0] if choice.is_single else {"type": "allowed_tools", "mode": mode, "tools": named}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
