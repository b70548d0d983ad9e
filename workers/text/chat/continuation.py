"""Renders a prompt that ends within the chat's last message, for `continue_final_message`.

A template always closes a message. So a mark is put where the message's text ends, and the rendered prompt is cut
there. The marks are lone surrogates, which no valid text holds.
"""

from collections.abc import Callable, Mapping
from typing import Any

from treadle.workers.protocol.errors import InputError
from treadle.workers.protocol.reasoning import ReasoningStyle, ReasoningTags

TemplateMessage = Mapping[str, Any]

_END_MARK = "\ud800"  # where the message ends. It also keeps a template from trimming the white space before it
_REASONING_MARK = "\ud801"  # shows whether the template keeps the message's finished reasoning


def render_continuation(
    message: TemplateMessage,
    render_ending_with: Callable[[TemplateMessage], str],
    style: ReasoningStyle,
    reads_reasoning_field: bool,
) -> str:
    """The prompt that ends as `message` does, and keeps that message's reasoning.

    `render_ending_with` renders the chat with a given message as its last. `reads_reasoning_field` says whether the
    template looks for reasoning in `reasoning_content`.
    """

    def render_to_end_mark(last_message: TemplateMessage) -> str | None:
        prompt, end_mark, _ = render_ending_with(last_message).rpartition(_END_MARK)
        return prompt.replace(_END_MARK, "") if end_mark else None

    has_place_for_reasoning = reads_reasoning_field or (message["content"] and not style.content_headers)
    if has_place_for_reasoning or not message.get("reasoning_content"):
        marked = _with_reasoning_mark(message, style.tags)
        prompt = render_to_end_mark(_with_end_mark(marked or message, style.tags, reads_reasoning_field))
        if prompt is not None and (marked is None or _REASONING_MARK in prompt):
            return prompt.replace(_REASONING_MARK, "")

    # The template drops reasoning, as is right for earlier turns. So the template is used only to open this turn, and
    # the message's text is added here.
    turn_start = render_to_end_mark({"role": message["role"], "content": _END_MARK})
    if turn_start is None:
        raise InputError("the chat template leaves out the end of the last message, so it cannot be continued")
    return _without_empty_reasoning(turn_start, style) + _as_generated(message, style)


def _with_reasoning_mark(message: TemplateMessage, tags: ReasoningTags) -> TemplateMessage | None:
    """The message with a mark at the end of its finished reasoning, or None if it has none."""

    def mark(reasoning: str) -> str:
        end = len(reasoning.rstrip())  # templates trim the rest
        return reasoning[:end] + _REASONING_MARK + reasoning[end:]

    _, closing_tag = tags
    if closing_tag in message["content"]:
        reasoning, _, answer = message["content"].partition(closing_tag)
        return {**message, "content": mark(reasoning) + closing_tag + answer}
    if message["content"] and message.get("reasoning_content"):
        return {**message, "reasoning_content": mark(message["reasoning_content"])}
    return None


def _with_end_mark(message: TemplateMessage, tags: ReasoningTags, reads_reasoning_field: bool) -> TemplateMessage:
    """The message with a mark at its end. Unfinished reasoning is moved to where the template looks for reasoning."""
    opening_tag, closing_tag = tags
    content = message["content"]
    unfinished_reasoning = None
    if not content:
        unfinished_reasoning = message.get("reasoning_content")
    elif content.lstrip().startswith(opening_tag) and closing_tag not in content:
        unfinished_reasoning = content.lstrip().removeprefix(opening_tag)

    if unfinished_reasoning is not None and reads_reasoning_field:
        return {**message, "content": "", "reasoning_content": f"{unfinished_reasoning}{_END_MARK}"}
    return {**message, "content": f"{content}{_END_MARK}"}


def _without_empty_reasoning(turn_start: str, style: ReasoningStyle) -> str:
    """The prompt without the markup at its end, which some templates write in place of the reasoning that they drop."""
    for markup in style.content_headers or reversed(style.tags):
        if turn_start.rstrip().endswith(markup):
            turn_start = turn_start.rstrip().removesuffix(markup)
    return turn_start


def _as_generated(message: TemplateMessage, style: ReasoningStyle) -> str:
    """The text of a message that has reasoning, as the model would have written it."""
    content: str = message["content"]
    reasoning = message.get("reasoning_content")
    if style.closing in content or not reasoning:
        return content
    if style.content_headers:
        start, end = style.opening, style.closing + style.content_headers[0]
    else:
        start, end = f"{style.opening}\n", f"\n{style.closing}\n\n"
    return f"{start}{reasoning}{end}{content}" if content else f"{start}{reasoning}"
