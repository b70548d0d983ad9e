"""Formats the reply to /v1/messages. Whole and streamed replies are made from the same blocks, so they agree."""

import secrets
from dataclasses import dataclass, field
from typing import Literal

from treadle.daemon.chat.answer_reader import AnswerDelta, AnswerReader, TextDelta, ToolCallStart, arguments_object
from treadle.daemon.deployments.deployment import Deployment
from treadle.daemon.dialects.opaque_reasoning import pack_reasoning
from treadle.daemon.dialects.reply_formatter import ReplyFormatter
from treadle.daemon.fields.json_body import Json
from treadle.daemon.generation.builder import PreparedGeneration
from treadle.daemon.generation.request_group import Answer
from treadle.daemon.http.responses import typed_event
from treadle.workers.protocol.events import GenerationEvent

BlockType = Literal["text", "thinking", "tool_use"]

# For each type of block, the type of its deltas and the key of their text.
_DELTAS: dict[BlockType, tuple[str, str]] = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


@dataclass(slots=True)
class _ContentBlock:
    """One stretch of an answer: its reasoning, its text, or a call."""

    type: BlockType
    call: ToolCallStart | None = None
    is_hidden: bool = False  # Only its signature holds its text.
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments

    @property
    def signature(self) -> str:
        return pack_reasoning("".join(self.pieces) if self.is_hidden else "")

    def as_json(self) -> Json:
        text = "" if self.is_hidden else "".join(self.pieces)
        if self.call:
            return {"type": "tool_use", "id": self.call.id, "name": self.call.name, "input": arguments_object(text)}
        if self.type == "thinking":
            return {"type": "thinking", "thinking": text, "signature": self.signature if self.pieces else ""}
        return {"type": "text", "text": text}


class MessageFormatter(ReplyFormatter):
    """The `ReplyFormatter` of /v1/messages. Only the last of its blocks is ever open."""

    def __init__(self, deployment: Deployment, prepared: PreparedGeneration, shows_reasoning: bool) -> None:
        assert prepared.expected_answer
        self._deployment = deployment
        self._prepared = prepared
        self._shows_reasoning = shows_reasoning
        self._reader = AnswerReader(prepared.expected_answer)
        self._blocks: list[_ContentBlock] = []
        self._head: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": deployment.model.name,
        }

    def whole_reply(self, answers: list[Answer]) -> Json:
        (answer,) = answers
        self._read(answer.event.text, is_last=True)
        content = tuple(block.as_json() for block in self._blocks)
        return self._head | {"content": content} | self._ending(answer) | {"usage": self._final_usage(answer)}

    def stream_start(self) -> str:
        usage = _usage(len(self._prepared.requests[0].prompt), cached_tokens=0, output_tokens=0)
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return typed_event({"type": "message_start", "message": message})

    def stream_event(self, index: int, event: GenerationEvent) -> str:
        return self._read(event.text)

    def stream_finish(self, answer: Answer) -> str:
        events = self._read("", is_last=True) + self._close_block()
        delta = {"type": "message_delta", "delta": self._ending(answer), "usage": self._final_usage(answer)}
        return events + typed_event(delta) + typed_event({"type": "message_stop"})

    def stream_keep_alive(self) -> str:
        return typed_event({"type": "ping"})

    def _read(self, text: str, is_last: bool = False) -> str:
        """Add generated text to the blocks. Like the next three methods, it returns the events that tell of that."""
        return "".join([self._add(delta) for delta in self._reader.read(text, is_last)])

    def _add(self, delta: AnswerDelta) -> str:
        if isinstance(delta, ToolCallStart):
            return self._open_block(_ContentBlock("tool_use", delta))
        events = ""
        if isinstance(delta, TextDelta):
            block_type: BlockType = "text" if "content" in delta.channels else "thinking"
            if not self._blocks or self._blocks[-1].type != block_type:
                is_hidden = block_type == "thinking" and not self._shows_reasoning
                events = self._open_block(_ContentBlock(block_type, is_hidden=is_hidden))
        block = self._blocks[-1]
        block.pieces.append(delta.text)
        if block.is_hidden:
            return events
        delta_type, key = _DELTAS[block.type]
        return events + self._block_event("delta", {"delta": {"type": delta_type, key: delta.text}})

    def _open_block(self, block: _ContentBlock) -> str:
        events = self._close_block()
        self._blocks.append(block)
        return events + self._block_event("start", {"content_block": block.as_json()})

    def _close_block(self) -> str:
        if not self._blocks:
            return ""
        block = self._blocks[-1]
        events = ""
        if block.type == "thinking":
            events = self._block_event("delta", {"delta": {"type": "signature_delta", "signature": block.signature}})
        return events + self._block_event("stop", {})

    def _block_event(self, name: str, members: Json) -> str:
        return typed_event({"type": f"content_block_{name}", "index": len(self._blocks) - 1} | members)

    def _ending(self, answer: Answer) -> Json:
        """Why the answer ended. Call this only once its text has been read to its end."""
        finish = answer.finish
        if finish.reason == "length":
            asked_tokens = self._prepared.source.max_tokens
            tokens = len(answer.event.tokens)
            is_context_full = self._deployment.fills_context(answer.request, tokens) and tokens != asked_tokens
            reason = "model_context_window_exceeded" if is_context_full else "max_tokens"
        elif self._reader.has_complete_calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if finish.reason == "stop" and finish.detail else "end_turn"
        return {"stop_reason": reason, "stop_sequence": finish.detail if reason == "stop_sequence" else None}

    def _final_usage(self, answer: Answer) -> Json:
        reasoning_tokens = self._reader.count_reasoning_tokens(answer.event.tokens, self._deployment.model)
        usage = _usage(len(answer.request.prompt), answer.finish.cached_tokens, len(answer.event.tokens))
        return usage | {"output_tokens_details": {"thinking_tokens": reasoning_tokens}}


def _usage(prompt_tokens: int, cached_tokens: int, output_tokens: int) -> Json:
    """In this API, the three counts of input tokens add up to the prompt."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_read_input_tokens": cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }
