"""Fits a chat to a template, so that no message, tool or call is left out of the prompt.

Published templates refuse or skip what they were not written for. So a probe of the chat is rendered, with a
placeholder for each of its texts. It is rewritten (rewrites.py), from the least change to the most, until every
placeholder comes out. The chat itself then gets the same rewrite.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from treadle.workers.protocol.errors import InputError
from treadle.workers.sandbox.parent import SandboxLimitError
from treadle.workers.text.chat import rewrites
from treadle.workers.text.chat.rewrites import MessageDict, ToolDict
from treadle.workers.text.chat.template import ChatTemplate
from treadle.workers.text.chat.tool_calls.formats import TOOL_FORMATS, ToolFormat

_PLACEHOLDER = re.compile(r"@\d+@")
_ALWAYS_PROBED_ROUNDS = 32  # at each end of a chat
_MAX_KNOWN_SHAPES = 512  # for each template
_MAX_SHAPE_CHARACTERS = 4096


@dataclass(frozen=True, slots=True)
class ChatInput:
    """What a chat template is given: messages and tools in transformers' form, and the template's options.

    A message's content is always a string, and every tool call has an id.
    """

    messages: list[MessageDict]
    tools: list[ToolDict] = field(default_factory=list)
    template_variables: dict[str, Any] = field(default_factory=dict)  # any others that the template may read
    add_generation_prompt: bool = True  # the prompt ends by opening the assistant's turn
    continue_final_message: bool = False  # the prompt ends within the last message

    @property
    def template_options(self) -> dict[str, Any]:
        """The keyword arguments for `ChatTemplate.render` and `ChatTemplate.encode`."""
        return self.template_variables | {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "tools": self.tools or None,
        }


class _ChatRewrite(NamedTuple):
    """One way to present a chat to a template."""

    tool_format: ToolFormat | None  # the format in which the model will then write its calls
    rewrite_tools: Callable[[ChatInput], ChatInput]
    rewrite_roles: Callable[[list[MessageDict]], list[MessageDict]]

    def apply(self, chat: ChatInput) -> ChatInput:
        chat = self.rewrite_tools(chat)
        return replace(chat, messages=self.rewrite_roles(chat.messages))


def fit_to_template(chat: ChatInput, template: ChatTemplate) -> tuple[ChatInput, ToolFormat | None]:
    """Return the chat as the template takes it, and the format in which its tools are then called.

    If no rewrite fits, the first rewrite's error is raised, since that rewrite is closest to what the user sent.
    """
    shape = _plain_shape(chat)
    known_rewrites = template.rewrites_by_shape
    rewrite = known_rewrites.get(shape) if shape else None
    if rewrite is None:
        rewrite = _first_rewrite_that_fits(chat, template)
        if shape:
            if len(known_rewrites) >= _MAX_KNOWN_SHAPES:
                known_rewrites.clear()
            known_rewrites[shape] = rewrite
    return rewrite.apply(chat), rewrite.tool_format if chat.tools else None


def _plain_shape(chat: ChatInput) -> str | None:
    """All that the probe of a short chat of plain messages depends on. It is None for any other chat."""
    if chat.tools or any(message.keys() != {"role", "content"} for message in chat.messages):
        return None
    turns = [(message["role"], bool(message["content"])) for message in chat.messages]
    shape = repr((turns, chat.template_variables, chat.add_generation_prompt))
    return shape if len(shape) <= _MAX_SHAPE_CHARACTERS else None


def _first_rewrite_that_fits(chat: ChatInput, template: ChatTemplate) -> _ChatRewrite:
    probe, origins = _make_probe(chat)
    failures = []
    for rewrite in _candidate_rewrites(chat, template):
        try:
            _check_renders_everything(template, rewrite.apply(probe), origins)
        except SandboxLimitError:
            raise
        except InputError as error:
            failures.append(error)
        else:
            return rewrite
    raise failures[0]


def _make_probe(chat: ChatInput) -> tuple[ChatInput, dict[str, str]]:
    """Return the chat with placeholders for its texts, and each placeholder's origin, such as "messages[2]"."""
    origins: dict[str, str] = {}

    def new_placeholder(origin: str) -> str:
        placeholder = f"@{len(origins)}@"
        origins[placeholder] = origin
        return placeholder

    messages = []
    for index in _probed_indices(chat.messages):
        message = chat.messages[index]
        origin = f"messages[{index}]"
        message = dict(message)
        if message["content"]:
            message["content"] = new_placeholder(origin)
        if "tool_calls" in message:
            message["tool_calls"] = [
                call | {"function": {"name": new_placeholder(origin), "arguments": {}}}
                for call in message["tool_calls"]
            ]
        messages.append(message)

    tools = []
    for index, tool in enumerate(chat.tools):
        name = new_placeholder(f"tools[{index}]")
        function = {"name": name, "description": "", "parameters": {"type": "object", "properties": {}}}
        tools.append(tool | {"function": function})
    return ChatInput(
        messages, tools, chat.template_variables, chat.add_generation_prompt, continue_final_message=False
    ), origins


def _probed_indices(messages: list[MessageDict]) -> list[int]:
    """Which messages the probe holds: all of a short chat's, and of a long one each shape of round once, and both ends.

    A round is an assistant's message and what follows it. An agent repeats a few shapes of round a thousand times.
    """
    starts = [index for index, message in enumerate(messages) if index == 0 or message["role"] == "assistant"]
    rounds = [range(start, end) for start, end in pairwise([*starts, len(messages)])]
    seen_shapes = set()
    indices: list[int] = []
    for number, members in enumerate(rounds):
        shape = tuple(
            (
                message["role"],
                bool(message["content"]),
                "reasoning_content" in message,
                len(message.get("tool_calls", ())),
            )
            for message in messages[members.start : members.stop]
        )
        if shape not in seen_shapes or not _ALWAYS_PROBED_ROUNDS <= number < len(rounds) - _ALWAYS_PROBED_ROUNDS:
            indices += members
        seen_shapes.add(shape)
    return indices


def _check_renders_everything(template: ChatTemplate, probe: ChatInput, origins: dict[str, str]) -> None:
    """Raise InputError if the template refuses the probe, or leaves out one of its placeholders."""
    prompt = template.render(probe.messages, **probe.template_options)
    reasoning = "".join(message.get("thinking", "") for message in probe.messages)  # A template may drop that.
    rendered = set(_PLACEHOLDER.findall(prompt + reasoning))
    for placeholder, origin in origins.items():
        if placeholder not in rendered:
            raise InputError(f"the chat template leaves out {origin}")


def _candidate_rewrites(chat: ChatInput, template: ChatTemplate) -> Iterator[_ChatRewrite]:
    """The rewrites to try, from the least change to the most."""
    has_tool_messages = any(message["role"] == "tool" or "tool_calls" in message for message in chat.messages)
    if not chat.tools and not has_tool_messages:
        for rewrite_roles in (
            rewrites.keep_roles,
            rewrites.merge_system_messages,
            rewrites.fold_system_into_first_turn,
        ):
            yield _ChatRewrite(None, _keep_tools, rewrite_roles)
        return

    role_rewrites = (rewrites.keep_roles, rewrites.merge_system_messages, rewrites.system_as_user)
    if native_format := template.tool_format:
        for rewrite_roles in role_rewrites:
            yield _ChatRewrite(native_format, partial(_with_native_calls, native_format), rewrite_roles)
    for rewrite_roles in role_rewrites:
        yield _ChatRewrite(TOOL_FORMATS["hermes"], _with_tools_as_text, rewrite_roles)


def _keep_tools(chat: ChatInput) -> ChatInput:
    return chat


def _with_native_calls(tool_format: ToolFormat, chat: ChatInput) -> ChatInput:
    return replace(
        chat,
        messages=rewrites.adapt_calls(chat.messages, tool_format),
        tools=rewrites.adapt_tools(chat.tools, tool_format),
    )


def _with_tools_as_text(chat: ChatInput) -> ChatInput:
    return replace(chat, messages=rewrites.tools_as_text(chat.messages, chat.tools), tools=[])
