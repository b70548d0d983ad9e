"""Turns a chat into prompt tokens, through the model's chat template."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from itertools import dropwhile
from typing import Any

from treadle.daemon.chat.messages import ChatMessage, template_messages
from treadle.daemon.chat.tools import Tool, ToolChoice, tools_to_list
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.images import AttachedImage
from treadle.daemon.fields.json_body import Json
from treadle.daemon.images.prompt_images import PromptImages
from treadle.daemon.preprocessing.prompts import check_could_fit, check_size, checked_prompt
from treadle.daemon.preprocessing.served_model import ServedModel
from treadle.daemon.preprocessing.token_cache import PartsEncoder
from treadle.daemon.settings.request_defaults import ReasoningFormat
from treadle.workers.text.chat.fitting import ChatInput, fit_to_template
from treadle.workers.text.chat.template import ChatTemplate
from treadle.workers.text.chat.tool_calls.formats import ToolFormat

RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message", "bos_token", "eos_token")


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    """A chat to answer. None leaves a setting to the server, or to what the messages imply."""

    messages: tuple[ChatMessage, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    reasoning_format: ReasoningFormat | None = None
    earlier_tokens: tuple[int, ...] = ()  # of turns that are already rendered, which go before this chat's prompt

    @property
    def images(self) -> list[AttachedImage]:
        return [image for message in self.messages for image in message.images]


@dataclass(frozen=True, slots=True)
class EncodedChat:
    tokens: tuple[int, ...]
    tool_format: ToolFormat | None  # in which the prompt asks for calls, if it offers tools


def chat_input(chat: ChatPrompt, server_variables: Mapping[str, Any]) -> ChatInput:
    """What the chat template is given. A last message from the assistant is continued, unless the chat says not to."""
    messages = template_messages(chat.messages)
    last = chat.messages[-1]
    can_continue = last.role == "assistant" and not last.tool_calls
    opens_turn = chat.add_generation_prompt
    continues = chat.continue_final_message
    if continues and opens_turn:
        raise FieldError("continue_final_message", "cannot be used together with add_generation_prompt")
    if continues and not can_continue:
        raise FieldError("continue_final_message", "needs a last message from the assistant, without tool calls")
    if continues is None:
        continues = can_continue and opens_turn is None
    if continues and not (last.content or last.reasoning):
        # An empty message is a turn that has only been opened, and only the template knows how one opens.
        messages = messages[:-1] or messages
        opens_turn, continues = True, False
    return ChatInput(
        messages,
        [tool.for_template() for tool in tools_to_list(chat.tools)],
        _template_variables(chat, server_variables),
        add_generation_prompt=opens_turn is not False and not continues,
        continue_final_message=continues,
    )


def with_images(
    chat: ChatPrompt, model: ServedModel, encoder: PartsEncoder
) -> tuple[ChatPrompt, PartsEncoder, PromptImages | None]:
    """The chat as its template should see it, an encoder that gives its images their tokens, and those images."""
    if not chat.images:
        return chat, encoder, None
    images = PromptImages("messages", chat.images, model)
    return spaced_for(images, chat), partial(images.encode, encoder), images


def spaced_for(images: PromptImages, chat: ChatPrompt) -> ChatPrompt:
    messages = tuple(replace(message, content=images.fit_spacing(message.content)) for message in chat.messages)
    return replace(chat, messages=messages)


def template_of(model: ServedModel, chat: ChatInput) -> ChatTemplate:
    template = model.template_for(offers_tools=bool(chat.tools))
    if template is None:
        raise FieldError(
            "messages",
            "cannot be used, since this model has no chat template: start the server with --chat-template NAME or "
            "--chat-template-file PATH",
        )
    return template


def render_chat(chat: ChatInput, model: ServedModel) -> str:
    """The prompt's text, whether or not it fits the context."""
    template = template_of(model, chat)
    check_size("messages", _count_characters(chat), model)
    fitted, _ = fit_to_template(chat, template)
    return template.render(fitted.messages, **fitted.template_options)


def count_chat_tokens(chat: ChatInput, model: ServedModel, encoder: PartsEncoder) -> int:
    """The prompt's length in tokens, whether or not it fits the context."""
    check_size("messages", _count_characters(chat), model)
    parts, _ = _render_parts(chat, model)
    return len(encoder(parts))


def encode_chat(field: str, chat: ChatInput, model: ServedModel, encoder: PartsEncoder) -> EncodedChat:
    """The prompt's tokens. `field` is the request field that an error names."""
    check_could_fit(field, _count_certain_characters(chat), model)
    check_size(field, _count_characters(chat), model, is_prompt=True)
    parts, tool_format = _render_parts(chat, model)
    check_could_fit(field, sum(map(len, parts)), model)  # Only now is it known what else the template shows.
    return EncodedChat(checked_prompt(field, encoder(parts), model), tool_format)


def encode_negative_chat(
    negative_prompt: str, chat: ChatInput, model: ServedModel, encoder: PartsEncoder
) -> tuple[int, ...]:
    """The tokens that guidance steers away from: the same chat, with `negative_prompt` as its system message."""
    later_messages = dropwhile(lambda message: message["role"] == "system", chat.messages)
    negative = replace(chat, messages=[{"role": "system", "content": negative_prompt}, *later_messages])
    return encode_chat("negative_prompt", negative, model, encoder).tokens


def _render_parts(chat: ChatInput, model: ServedModel) -> tuple[list[str], ToolFormat | None]:
    """`ChatTemplate.render_parts` of the chat, and the format in which it asks for calls."""
    template = template_of(model, chat)
    fitted, tool_format = fit_to_template(chat, template)
    return template.render_parts(fitted.messages, **fitted.template_options), tool_format


def _template_variables(chat: ChatPrompt, server_variables: Mapping[str, Any]) -> Json:
    """The variables that llama-server gives a template, overridden by the server's own and then by the chat's."""
    now = datetime.now()
    variables: Json = {
        "enable_thinking": True,
        "preserve_reasoning": True,
        "date_string": now.strftime("%d %b %Y"),
        "datetime": now.strftime("%b %d %Y"),
    }
    variables.update(server_variables)
    if chat.reasoning_effort:
        variables.update(enable_thinking=chat.reasoning_effort != "none", reasoning_effort=chat.reasoning_effort)
    variables.update(chat.template_variables)
    for name in RESERVED_VARIABLES:
        if name in variables:
            raise FieldError("chat_template_kwargs", f"may not set {name}")

    # Templates have several names for these two settings.
    synonyms: Json = {"reasoning_strength": variables.get("reasoning_effort")}
    preserves = variables["preserve_reasoning"]
    if isinstance(preserves, bool):
        synonyms["preserve_thinking"] = preserves
        synonyms |= dict.fromkeys(("clear_thinking", "drop_thinking", "truncate_history_thinking"), not preserves)
    return synonyms | variables


def _count_content_characters(chat: ChatInput) -> int:
    return sum(len(message["content"]) for message in chat.messages)


def _count_certain_characters(chat: ChatInput) -> int:
    """The size of what every template shows: the messages' content and the tools' descriptions."""
    return _count_content_characters(chat) + sum(len(tool["function"]["description"]) for tool in chat.tools)


def _count_characters(chat: ChatInput) -> int:
    """The size of all that the template is given."""
    extras = [[value for key, value in message.items() if key not in ("role", "content")] for message in chat.messages]
    others = json.dumps([chat.tools, chat.template_variables, *filter(None, extras)], ensure_ascii=False)
    return len(others) + _count_content_characters(chat)
