"""Formats the reply to /v1/responses. A whole reply is the one that a stream of it would end with."""

import itertools
from collections.abc import Callable, Iterable, Mapping

from treadle.daemon.chat.answer_format import ExpectedAnswer
from treadle.daemon.chat.answer_reader import AnswerDelta, AnswerReader, TextDelta, ToolCallStart
from treadle.daemon.dialects.openai.responses.output_items import ID_PREFIXES, ItemEvent, ItemType, OutputItem, Status
from treadle.daemon.dialects.openai.responses.store import item_id
from treadle.daemon.dialects.openai.responses.tools import ResponseTool
from treadle.daemon.dialects.reply_formatter import ReplyFormatter
from treadle.daemon.fields.errors import ContextOverflowError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.errors import status_of
from treadle.daemon.http.responses import EncodedJson, dump_plain, sse_event, typed_event
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.workers.protocol.errors import TreadleError
from treadle.workers.protocol.events import GenerationEvent

_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # by status; any other is a server_error


class ResponseEvents:
    """Writes and numbers the events of one response's stream.

    `head` is the response before it has any output. `echoed` has what it repeats of the request, which can be large.
    Make this off the event loop, since it encodes that.
    """

    def __init__(self, head: Json, echoed: Json) -> None:
        self.response_id: str = head["id"]
        self._head = head
        self._echoed = {name: EncodedJson(dump_plain(value)) for name, value in echoed.items()}
        self._sequence_numbers = itertools.count()

    def response(self, members: Json) -> Json:
        """The whole response, with these members."""
        return self._head | self._echoed | members

    def encode(self, events: Iterable[ItemEvent]) -> str:
        return "".join([typed_event(self._numbered(name) | members) for name, members in events])

    def of_whole(self, name: str, response: Json) -> str:
        """An event that carries the whole response."""
        return sse_event(self._numbered(name) | {"response": response}, f"response.{name}")

    def keep_alive(self) -> str:
        """An event, since Codex does not count a comment as activity. It repeats nothing of the request."""
        return self.of_whole("in_progress", self._head)

    def start(self) -> str:
        return self.of_whole("created", self.response({})) + self.of_whole("in_progress", self.response({}))

    def failed(self, error: TreadleError, output: Iterable[Json] = ()) -> str:
        code = _ERROR_CODES.get(status_of(error), "server_error")
        if isinstance(error, ContextOverflowError):
            code = "context_length_exceeded"
        members = {"status": "failed", "error": {"code": code, "message": str(error)}, "output": list(output)}
        return self.of_whole("failed", self.response(members))

    def _numbered(self, name: str) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers)}


class ResponseFormatter(ReplyFormatter):
    """The `ReplyFormatter` of /v1/responses. Only the last of its items is ever in progress."""

    def __init__(
        self,
        model: ServedModel,
        events: ResponseEvents,
        expected: ExpectedAnswer,
        tools: Mapping[str, ResponseTool],
        packs_reasoning: bool,
        save: Callable[[Json], None],
    ) -> None:
        """`save` gets the finished response, before the client does."""
        self._model = model
        self._events = events
        self._reader = AnswerReader(expected)
        self._tools = tools
        self._packs_reasoning = packs_reasoning
        self._save = save
        self._items: list[OutputItem] = []

    def whole_reply(self, answers: list[Answer]) -> Json:
        (answer,) = answers
        self._read(answer.event.text)
        self._finish_items(answer)
        return self._saved_response(answer)

    def stream_start(self) -> str:
        return self._events.start()

    def stream_event(self, index: int, event: GenerationEvent) -> str:
        return self._events.encode(self._read(event.text))

    def stream_finish(self, answer: Answer) -> str:
        events = self._events.encode(self._finish_items(answer))
        return events + self._events.of_whole(self._status_of(answer), self._saved_response(answer))

    def stream_keep_alive(self) -> str:
        return self._events.keep_alive()

    def stream_error(self, error: TreadleError, path: str) -> str:
        return self._events.failed(error, (item.as_json() for item in self._items if item.status == "completed"))

    def _read(self, text: str, is_last: bool = False) -> list[ItemEvent]:
        """Add generated text to the items. Like the next three methods, it returns the events that tell of that."""
        return [event for delta in self._reader.read(text, is_last) for event in self._add(delta)]

    def _add(self, delta: AnswerDelta) -> list[ItemEvent]:
        if isinstance(delta, ToolCallStart):
            tool = self._tools[delta.name]
            return self._open_item(tool.call_type, tool, delta.id)
        events = []
        if isinstance(delta, TextDelta):
            item_type: ItemType = "message" if "content" in delta.channels else "reasoning"
            if not self._items or self._items[-1].type != item_type:
                events = self._open_item(item_type)
        return events + self._items[-1].add(delta.text)

    def _open_item(self, item_type: ItemType, tool: ResponseTool | None = None, call_id: str = "") -> list[ItemEvent]:
        events = self._items[-1].close("completed") if self._items else []
        index = len(self._items)
        id = item_id(ID_PREFIXES[item_type], self._events.response_id, index)
        self._items.append(OutputItem(item_type, id, index, tool, call_id, self._packs_reasoning))
        return events + self._items[-1].open()

    def _finish_items(self, answer: Answer) -> list[ItemEvent]:
        events = self._read("", is_last=True)
        if not self._items:  # Clients expect a message, however empty.
            events += self._open_item("message")
        return events + self._items[-1].close(self._status_of(answer))

    def _saved_response(self, answer: Answer) -> Json:
        status = self._status_of(answer)
        input_tokens = len(answer.request.prompt)
        output_tokens = len(answer.event.tokens)
        reasoning_tokens = self._reader.count_reasoning_tokens(answer.event.tokens, self._model)
        members = {
            "status": status,
            "output": tuple(item.as_json() for item in self._items),
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": input_tokens,
                "input_tokens_details": {"cached_tokens": answer.finish.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": output_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                "total_tokens": input_tokens + output_tokens,
            },
        }
        response = self._events.response(members)
        self._save(response)
        return response

    def _status_of(self, answer: Answer) -> Status:
        """A stop string can cut a call short, as the limit on tokens can. Call this once the text has been read."""
        has_cut_call = any(item.tool for item in self._items) and not self._reader.has_complete_calls
        return "incomplete" if answer.finish.reason == "length" or has_cut_call else "completed"
