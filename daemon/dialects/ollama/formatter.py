"""Formats the replies of Ollama's /api/chat and /api/generate, whose streams are lines of JSON."""

import time
from collections import defaultdict
from datetime import UTC, datetime
from functools import lru_cache

from treadle.daemon.chat.answer_reader import AnswerReader, TextDelta, ToolCallStart, arguments_object
from treadle.daemon.dialects.logprobs import logprob_entries
from treadle.daemon.dialects.reply_formatter import ReplyFormatter
from treadle.daemon.fields.json_body import Json
from treadle.daemon.generation.builder import PreparedGeneration
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.responses import dump_chunk, json_line
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest

_KEYS = {"content": "content", "reasoning": "thinking"}  # of a message, for each channel


def timestamp(unix_seconds: float) -> str:
    """A time in RFC 3339. Every token's line has one, so the part up to the second is formatted only once."""
    seconds, microseconds = divmod(round(unix_seconds * 1e6), 10**6)
    return f"{_date_and_time(seconds)}.{microseconds:06}Z"


@lru_cache(maxsize=2)
def _date_and_time(unix_seconds: int) -> str:
    return datetime.fromtimestamp(unix_seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S")


def nanoseconds(seconds: float) -> int:
    """A duration. It is never 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))


def reply_line(model_name: str, is_chat: bool, message: Json) -> Json:
    """A line that is not the last. `message` has any of `content`, `thinking` and `tool_calls`."""
    head = {"model": model_name, "created_at": timestamp(time.time())}
    if is_chat:
        return head | {"message": {"role": "assistant", "content": ""} | message, "done": False}
    thinking = {"thinking": message["thinking"]} if "thinking" in message else {}
    return head | {"response": message.get("content", "")} | thinking | {"done": False}


class OllamaFormatter(ReplyFormatter):
    """The `ReplyFormatter` of both routes. A call's arguments are an object, so calls are sent whole, at the end."""

    stream_content_type = "application/x-ndjson"

    def __init__(self, model: ServedModel, is_chat: bool, returns_context: bool, prepared: PreparedGeneration) -> None:
        self._model = model
        self._is_chat = is_chat
        self._returns_context = returns_context
        self._reader = AnswerReader(prepared.expected_answer) if prepared.expected_answer else None
        self._calls: list[tuple[ToolCallStart, list[str]]] = []  # each with the pieces of its arguments
        self._started_at = time.monotonic()

    def whole_reply(self, answers: list[Answer]) -> Json:
        (answer,) = answers
        message = self._read(answer.event.text, is_last=True)
        return self._line(message) | self._logprobs(answer.event) | self._ending(answer)

    def stream_event(self, index: int, event: GenerationEvent) -> str:
        message = self._read(event.text)
        if event.logprobs:
            return json_line(self._line(message) | self._logprobs(event))
        return f"{dump_chunk(self._line(message))}\n" if message else ""

    def stream_finish(self, answer: Answer) -> str:
        held_back = self._read("", is_last=True)
        lines = json_line(self._line(held_back)) if held_back else ""
        return lines + json_line(self._line({}) | self._ending(answer))

    def stream_keep_alive(self) -> str:
        """A line with no text, since clients parse every line."""
        return json_line(self._line({}))

    def _read(self, text: str, is_last: bool = False) -> Json:
        """What this much more generated text adds to the message."""
        if self._reader is None or (self._reader.is_rest_content and not is_last):
            return {"content": text} if text else {}
        message: Json = defaultdict(str)
        for delta in self._reader.read(text, is_last):
            if isinstance(delta, TextDelta):
                message[_KEYS[delta.channels[0]]] += delta.text
            elif isinstance(delta, ToolCallStart):
                self._calls.append((delta, []))
            else:
                self._calls[-1][1].append(delta.text)
        if is_last:
            # A call that was cut short is left out, since a client could not tell it from a whole one.
            whole_calls = self._calls if self._reader.has_complete_calls else self._calls[:-1]
            if whole_calls:
                message["tool_calls"] = tuple(_call_json(start, "".join(pieces)) for start, pieces in whole_calls)
        return dict(message)

    def _line(self, message: Json) -> Json:
        return reply_line(self._model.name, self._is_chat, message)

    def _logprobs(self, event: GenerationEvent) -> Json:
        return {"logprobs": logprob_entries(event, self._model)} if event.logprobs else {}

    def _ending(self, answer: Answer) -> Json:
        finish = answer.finish
        context = {"context": _text_tokens(answer.request) + answer.event.tokens} if self._returns_context else {}
        return context | {
            "done": True,
            "done_reason": "length" if finish.reason == "length" else "stop",
            "total_duration": nanoseconds(time.monotonic() - self._started_at),
            "load_duration": 0,
            "prompt_eval_count": len(answer.request.prompt),
            "prompt_eval_duration": nanoseconds(finish.prompt_seconds),
            "eval_count": len(answer.event.tokens),
            "eval_duration": nanoseconds(finish.generation_seconds),
        }


def _call_json(start: ToolCallStart, arguments: str) -> Json:
    function = {"index": start.index, "name": start.name, "arguments": arguments_object(arguments)}
    return {"id": start.id, "function": function}


def _text_tokens(request: EngineRequest) -> tuple[int, ...]:
    """The prompt without its images' placeholders, which a later call would read as text."""
    starts = [0, *(span.end for span in request.images)]
    ends = [*(span.start for span in request.images), len(request.prompt)]
    return tuple(token for start, end in zip(starts, ends, strict=True) for token in request.prompt[start:end])
