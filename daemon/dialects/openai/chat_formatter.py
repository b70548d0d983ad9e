"""A chat's reply, whole and streamed. Both are made from the same deltas, so they cannot differ."""

import secrets
import string
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from treadle.daemon.dialects.logprobs import token_entries
from treadle.daemon.dialects.openai.choices import Kind, OpenAiReply
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.body import Json
from treadle.daemon.http.responses import dump, dump_flat
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.text.chat.answer_parser import AnswerFormat, AnswerParser, AnswerPart
from treadle.workers.text.vocabulary import Vocabulary

_SPLIT: dict[AnswerPart, tuple[str, ...]] = {"markup": (), "reasoning": ("reasoning_content",), "content": ("content",)}
# For each `reasoning_format`, the fields of a message that get each part of the text.
REASONING_FORMATS: dict[str, dict[AnswerPart, tuple[str, ...]]] = {
    "auto": _SPLIT,
    "none": _SPLIT | {"markup": ("content",), "reasoning": ("content",)},
    "deepseek": _SPLIT,
    "deepseek-legacy": _SPLIT | {"markup": ("content",), "reasoning": ("reasoning_content", "content")},
}
MESSAGE = Kind(
    "chatcmpl",
    "chat.completion",
    "chat.completion.chunk",
    lambda text: {"message": {"role": "assistant", "content": text}},
    '"delta":{"role":"assistant","content":""}',
    '"delta":{}',
)


@dataclass(frozen=True, slots=True)
class Reading:
    """How a chat's answers are to be read."""

    shape: AnswerFormat
    reasoning_format: str
    echoed: str = ""  # content that comes before the model's
    includes_reasoning: bool = True


class _Message:
    """One choice."""

    def __init__(self, reading: Reading) -> None:
        self._reader = AnswerParser(reading.shape)
        self._closing_tag = reading.shape.tags[1].encode()
        self._fields = REASONING_FORMATS[reading.reasoning_format]
        if not reading.includes_reasoning:
            self._fields = self._fields | {"markup": (), "reasoning": ()}
        self._echoed = reading.echoed
        self._calls = 0

    def deltas(self, text: str, last: bool = False) -> Iterator[Json]:
        if self._echoed:
            yield {"content": self._echoed}
            self._echoed = ""
        for part, words in self._reader.push(text, last):
            if part == "name":
                # Nine letters and digits are the one kind of id that every template takes back.
                id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
                function = {"name": words, "arguments": ""}
                yield {"tool_calls": [{"index": self._calls, "id": id, "type": "function", "function": function}]}
                self._calls += 1
            elif part == "arguments":
                yield {"tool_calls": [{"index": self._calls - 1, "function": {"arguments": words}}]}
            elif fields := self._fields[part]:
                yield dict.fromkeys(fields, words)

    def whole(self, text: str) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        calls: list[Json] = []
        for delta in self.deltas(text, last=True):
            for call in delta.pop("tool_calls", ()):
                index = call.pop("index")
                if "id" in call:
                    calls.append(call)
                else:
                    calls[index]["function"]["arguments"] += call["function"]["arguments"]
            message |= {name: message.get(name, "") + words for name, words in delta.items()}
        return message | {"content": message["content"] or None, "tool_calls": calls} if calls else message

    def reasoning_tokens(self, tokens: tuple[int, ...], vocabulary: Vocabulary) -> int:
        """How many of the answer's tokens its reasoning took, with its tags. The answer must have been read."""
        if not self._reader.has_thought:
            return 0
        pieces = [vocabulary.pieces[token] or vocabulary.piece(token, special=True) for token in tokens]
        start = b"".join(pieces).find(self._closing_tag)
        if start < 0:
            return len(tokens)
        return 1 + bisect_left(list(accumulate(map(len, pieces))), start + len(self._closing_tag))

    def finish_reason(self, answer: Answer) -> str:
        if answer.finish.reason == "length":
            return "length"
        return "tool_calls" if self._reader.called else "stop"


class ChatReply(OpenAiReply):
    def __init__(
        self, requests: list[EngineRequest], model: ServedModel, system_fingerprint: str, reading: Reading, values: Json
    ) -> None:
        def entries(index: int, event: GenerationEvent) -> Json:
            return {"content": token_entries(event, model.tokenizer.vocabulary)}

        super().__init__(MESSAGE, requests, model.name, system_fingerprint, entries, values)
        self._messages = [_Message(reading) for _ in requests]
        self._vocabulary = model.tokenizer.vocabulary

    def piece(self, index: int, event: GenerationEvent) -> str:
        """Logprobs come with their tokens, even while the text of those is held back."""
        deltas, before = list(self._messages[index].deltas(event.text)), self._progress(index, event)
        timings = self._paces[index].timings(event)
        if not (deltas or event.logprobs):
            return before
        first, *rest = deltas or [{"content": ""}]
        logprobs = dump(self._logprobs(index, event)) if event.logprobs else "null"
        own = self._chunk(index, f'"delta":{dump_flat(first)}', logprobs, more=timings)
        return before + own + self._deltas(index, rest)

    def finish(self, answer: Answer) -> str:
        message = self._messages[answer.index]
        held = self._deltas(answer.index, list(message.deltas("", last=True)))
        reason = dump_flat(message.finish_reason(answer))
        return held + self._chunk(answer.index, MESSAGE.closing, reason=reason, more=self._last_words(answer))

    def whole(self, answers: list[Answer]) -> Json:
        read = [
            {"message": message.whole(answer.event.text), "finish_reason": message.finish_reason(answer)}
            for message, answer in zip(self._messages, answers, strict=True)
        ]
        reply = super().whole(answers)
        for choice, members in zip(reply["choices"], read, strict=True):
            choice.update(members)
        return reply

    def _costs(self, answers: list[Answer]) -> Json:
        counts = (
            self._messages[answer.index].reasoning_tokens(answer.event.tokens, self._vocabulary) for answer in answers
        )
        costs = super()._costs(answers)
        costs["usage"]["completion_tokens_details"] = {"reasoning_tokens": sum(counts)}
        return costs

    def _deltas(self, index: int, deltas: list[Json]) -> str:
        return "".join([self._chunk(index, f'"delta":{dump_flat(delta)}') for delta in deltas])
