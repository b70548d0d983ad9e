"""The fields of Ollama's /api/chat and /api/generate."""

import re
from dataclasses import replace
from math import inf
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from treadle.daemon.chat.messages import ChatMessage
from treadle.daemon.chat.prompt import ChatPrompt
from treadle.daemon.chat.tools import ToolChoice
from treadle.daemon.dialects.logprobs import AlternativeCount
from treadle.daemon.dialects.openai.messages import MAX_MESSAGES, MessageFields
from treadle.daemon.dialects.openai.tools import ToolChoiceField, ToolList, listed_tools
from treadle.daemon.dialects.shared_fields import SharedFields
from treadle.daemon.fields.constraints import AnswerConstraint, GrammarSource, read_schema
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.images import ImageList
from treadle.daemon.fields.json_body import Json
from treadle.daemon.fields.model import RequestFields
from treadle.daemon.fields.types import Flag, OptionalFlag, TokenIds, read_flag
from treadle.daemon.fields.unsupported import UnsupportedField
from treadle.daemon.generation.request import Prompt, TextPrompts, TextWithImages
from treadle.daemon.preprocessing.infill import InfillPrompt

SHARED_NAMES_OF_OPTIONS = {"num_keep": "n_keep", "tfs_z": "tfs"}  # The other options have names that are shared.
_EFFORTS = ("low", "medium", "high", "max")
_DURATION_PART = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(ns|us|µs|ms|s|m|h)")
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}


def _read_keep_alive(value: Any) -> float:
    """Seconds, from a number or from a duration as Go writes it. A negative time is for ever."""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,20}(\.[0-9]{1,20})?", value):
        value = float(value)
    if isinstance(value, str) and len(value) < 100 and re.fullmatch(f"[-+]?(?:{_DURATION_PART.pattern})+", value):
        seconds = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in _DURATION_PART.findall(value))
        value = -seconds if value.startswith("-") else seconds
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError('must be a number of seconds, or a duration such as "5m"')
    return inf if value < 0 else float(value)


def _read_format(value: Any) -> GrammarSource | None:
    if value == "":
        return None
    if value != "json" and not isinstance(value, dict):
        raise ValueError('must be "json" or a JSON schema')
    return read_schema({"type": "object"} if value == "json" else value)


def _read_think(value: Any) -> bool | str:
    if value in _EFFORTS:
        return str(value)
    try:
        return read_flag(value)
    except ValueError:
        raise ValueError(f"must be true, false or one of {', '.join(_EFFORTS)}") from None


KeepAlive = Annotated[float | None, PlainValidator(_read_keep_alive)]


class OllamaFields(RequestFields):
    """The fields of both routes, beyond those of every dialect."""

    options: Json = Field(default_factory=dict)
    format: Annotated[GrammarSource | None, PlainValidator(_read_format)] = None
    think: Annotated[bool | str | None, PlainValidator(_read_think)] = None
    keep_alive: KeepAlive = None
    logprobs: Flag = False
    top_logprobs: AlternativeCount = 0
    chat_template_kwargs: Json = Field(default_factory=dict)
    # These let Ollama cut a prompt that is too long. Here it is an error, whatever they say.
    truncate: Any = None
    shift: Any = None

    def shared_fields(self, body: Json) -> SharedFields:
        """The fields of every dialect, most of which Ollama keeps in `options`. Streaming is its default."""
        options = {SHARED_NAMES_OF_OPTIONS.get(name, name): value for name, value in self.options.items()}
        if options.get("num_predict") == 0:  # which is no limit to Ollama
            del options["num_predict"]
        stream = {"stream": True if body.get("stream") is None else body["stream"]}
        try:
            return SharedFields.parse(body | options | stream, type(self))
        except FieldError as error:
            own_names = {SHARED_NAMES_OF_OPTIONS.get(name, name): name for name in self.options}
            if error.field not in own_names:
                raise
            raise FieldError(f"options.{own_names[error.field]}", error.complaint) from None

    def constraint(self) -> AnswerConstraint | None:
        return None if self.format is None else AnswerConstraint("format", self.format)

    def alternative_count(self) -> int | None:
        """`GenerationRequest.logprobs`."""
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def _chat_of(self, *messages: ChatMessage) -> ChatPrompt:
        switch = {"enable_thinking": self.think} if isinstance(self.think, bool) else {}
        return ChatPrompt(
            messages,
            template_variables=switch | self.chat_template_kwargs,
            reasoning_effort=self.think if isinstance(self.think, str) else None,
            reasoning_format="auto",  # Reasoning always has a key of its own.
        )


class _OllamaMessage(MessageFields):
    thinking: str = ""
    tool_name: str = ""

    def message(self) -> ChatMessage:
        message = super().message()
        return replace(message, name=self.tool_name or message.name, reasoning=self.thinking or message.reasoning)


def _with_content(message: Any) -> Any:
    """Ollama's clients leave out a message's content if it is empty, or send null."""
    if isinstance(message, dict) and message.get("content") is None:
        return message | {"content": ""}
    return message


class OllamaChatFields(OllamaFields):
    """The own fields of /api/chat."""

    messages: list[Annotated[_OllamaMessage, BeforeValidator(_with_content)]] = Field(
        default_factory=list, max_length=MAX_MESSAGES, fail_fast=True
    )
    tools: ToolList = Field(default_factory=list)
    # Ollama has neither of these. They are OpenAI's.
    tool_choice: ToolChoiceField = ToolChoice()
    parallel_tool_calls: OptionalFlag = None

    def generation_prompt(self, has_template: bool) -> Prompt | None:
        """None if the call has no messages, and so only asks for the model."""
        if not self.messages:
            return None
        chat = self._chat_of(*(fields.message() for fields in self.messages))
        tools = listed_tools(self.tools)
        return replace(chat, tools=tools, tool_choice=self.tool_choice, parallel_tool_calls=self.parallel_tool_calls)


class OllamaGenerateFields(OllamaFields):
    """The own fields of /api/generate."""

    unsupported = (UnsupportedField("template", "a template in Go's syntax"),)

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: Flag = False
    context: TokenIds = ()
    images: ImageList = ()  # They go before the prompt.

    def generation_prompt(self, has_template: bool) -> Prompt | None:
        """None if the call has no prompt, and so only asks for the model."""
        if (self.raw or self.suffix) and (self.system or self.context):
            raise FieldError("raw" if self.raw else "suffix", "cannot be used together with system or context")
        is_plain = self.raw or not (has_template or self.system)
        if self.images and (self.suffix or (is_plain and self.context)):
            raise FieldError("images", "cannot be used together with a suffix, or with a plain prompt's context")
        if self.suffix:
            return InfillPrompt([self.prompt], [self.suffix])
        text = "".join(image.marker for image in self.images) + self.prompt
        if not text:
            return None
        if is_plain:
            return TextWithImages(text, self.images) if self.images else TextPrompts([[*self.context, text]])
        system = [ChatMessage("system", self.system)] if self.system else []
        return replace(
            self._chat_of(*system, ChatMessage("user", text, images=self.images)), earlier_tokens=self.context
        )
