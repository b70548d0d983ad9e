"""What the methods of `treadle.LLM` return, and how each is read from a route's reply."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError

from treadle.daemon.fields.json_body import Json


@dataclass(frozen=True, slots=True)
class ScoredToken:
    """A token and its log-probability."""

    id: int
    text: str
    logprob: float
    top: list["ScoredToken"] = field(default_factory=list)  # the likeliest tokens in its place, best first


@dataclass(frozen=True, slots=True)
class FunctionCall:
    """A call of a tool. In a stream, a call's first chunk has its id and name, and later ones more of `arguments`."""

    index: int  # among the answer's calls
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, slots=True)
class Generation:
    """One answer to a prompt or a chat."""

    text: str
    finish_reason: str  # "stop", "length" or "tool_calls"
    index: int  # among the `n` answers to its prompt
    reasoning: str
    tool_calls: list[FunctionCall]
    logprobs: list[ScoredToken]
    parsed: Any  # an instance of the call's `format`, or None if there is none or `text` is not one
    parse_error: str  # why `text` is not one
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int  # of all the answers to its prompt
    reply: Json = field(repr=False, compare=False)  # all that the HTTP route would have sent

    @property
    def message(self) -> Json:
        """A chat's answer as a message, to add to the conversation."""
        return dict(self.reply["choices"][self.index].get("message") or {"role": "assistant", "content": self.text})


@dataclass(frozen=True, slots=True)
class StreamChunk:
    """What is new in a streamed answer."""

    text: str
    finish_reason: str | None  # set in an answer's last chunk
    index: int  # of its answer, among the `n`
    reasoning: str
    tool_calls: list[FunctionCall]
    logprobs: list[ScoredToken]


@dataclass(frozen=True, slots=True)
class RankedDocument:
    """A document, and how well it answers the query."""

    index: int  # among the documents given
    text: str
    score: float


@dataclass(frozen=True, slots=True)
class Classification:
    """How likely each of some choices is after one prompt."""

    label: str  # the likeliest
    confidence: float  # its probability
    probabilities: dict[str, float]  # each choice's share among the choices
    logprobs: dict[str, float]  # each choice's own, summed over its tokens


def classification_in(reply: Json) -> Classification:
    probabilities = {item["text"]: item["probability"] for item in reply["data"]}
    label = max(probabilities, key=probabilities.__getitem__)
    logprobs = {item["text"]: item["logprob"] for item in reply["data"]}
    return Classification(label, probabilities[label], probabilities, logprobs)


def generations_in(reply: Json, answer_format: type[BaseModel] | None) -> Iterator[Generation]:
    """The answers in the reply to a text completion or a chat."""
    usage = reply["usage"]
    for choice in reply["choices"]:
        content = _read_choice(choice, choice.get("message", {}))
        parsed, parse_error = _parse(content.text, answer_format)
        yield Generation(
            text=content.text,
            finish_reason=choice["finish_reason"],
            index=content.index,
            reasoning=content.reasoning,
            tool_calls=content.tool_calls,
            logprobs=content.logprobs,
            parsed=parsed,
            parse_error=parse_error,
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
            completion_tokens=usage["completion_tokens"],
            reply=reply,
        )


def chunks_in(events: str) -> Iterator[StreamChunk]:
    """The chunks that have any content, among whole server-sent events of a text completion or a chat."""
    for line in events.split("\n"):
        if not line.startswith("data: {"):
            continue
        for choice in json.loads(line.removeprefix("data: "))["choices"]:
            chunk = _read_choice(choice, choice.get("delta", {}))
            if chunk.text or chunk.reasoning or chunk.tool_calls or chunk.logprobs or chunk.finish_reason:
                yield chunk


def _read_choice(choice: Json, message: Json) -> StreamChunk:
    calls = message.get("tool_calls", ())
    return StreamChunk(
        text=choice.get("text") or message.get("content") or "",
        finish_reason=choice["finish_reason"],
        index=choice["index"],
        reasoning=message.get("reasoning_content", ""),
        tool_calls=[_read_tool_call(index, call) for index, call in enumerate(calls)],
        logprobs=[_read_logprob(entry) for entry in (choice["logprobs"] or {}).get("content", ())],
    )


def _read_tool_call(position: int, call: Json) -> FunctionCall:
    function = call["function"]
    return FunctionCall(
        call.get("index", position), call.get("id", ""), function.get("name", ""), function["arguments"]
    )


def _read_logprob(entry: Json) -> ScoredToken:
    top = [_read_logprob(alternative) for alternative in entry.get("top_logprobs", ())]
    return ScoredToken(entry["id"], entry["token"], entry["logprob"], top)


def _parse(text: str, answer_format: type[BaseModel] | None) -> tuple[BaseModel | None, str]:
    """The instance that the text describes, or else why there is none. One bad answer must not cost the others."""
    try:
        return answer_format.model_validate_json(text) if answer_format else None, ""
    except ValidationError as error:
        return None, str(error)
