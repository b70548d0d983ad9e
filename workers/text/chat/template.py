"""Messages to a prompt, such that only the template's own markup can become control tokens.

Before rendering, the characters that open a control token in a message are swapped for lone surrogates, which no valid
text holds. The result is cut at its control tokens, and the characters are swapped back in what lies between. So plain
text is tokenised in the same runs as in the whole rendered string.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.protocol.errors import InputError
from treadle.workers.protocol.reasoning import REASONING_TAGS
from treadle.workers.sandbox.parent import RunawayError, Sandbox
from treadle.workers.text.chat.tool_formats import FORMATS, ToolFormat
from treadle.workers.text.tokenizer import Tokenizer, check_text

Message = Mapping[str, Any]

_MASKS = range(0xDC00, 0xE000)  # low surrogates alone, so that JSON never joins two into a character
_MAX_DEPTH = 64
_CUT = "\ud800"  # where a continued message ends. It keeps a template from trimming the white space before it
_THOUGHT_MARK = "\ud801"  # shows whether a template keeps the reasoning of that message
_JSON_ESCAPE = re.compile(r"\\\\|\\u([0-9a-fA-F]{4})")

RENDERER = "treadle.workers.text.chat.renderer:render"


class ChatTemplate:
    """Safe to share between threads. Every fault, a broken template's too, is an InputError when it is used."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self.thought_tags = next((tags for tags in REASONING_TAGS if tags[0] in source), REASONING_TAGS[0])
        self._tokenizer = tokenizer
        self._sandbox = Sandbox(RENDERER, "the chat template")
        vocabulary = tokenizer.vocabulary
        self._defaults = {
            "add_generation_prompt": True,
            "bos_token": "" if vocabulary.bos is None else vocabulary.controls[vocabulary.bos],
            "eos_token": "" if vocabulary.eos is None else vocabulary.controls[vocabulary.eos],
        }
        openers = sorted({ord(name[0]) for name in vocabulary.controls.values() if name})
        self._mask = dict(zip(openers, _MASKS, strict=False))
        self._unmask = {mask: opener for opener, mask in self._mask.items()}
        # Templates compare words and trim spaces, so those cannot be masked wherever they occur.
        self._mask_symbols = {code: mask for code, mask in self._mask.items() if not re.match(r"[\w\s]", chr(code))}

    @classmethod
    def from_file(cls, file: ModelFile, tokenizer: Tokenizer, source: str | None = None) -> Self | None:
        """`source` overrides the file's own."""
        source = source or file.metadata.get("tokenizer.chat_template")
        return cls(source, tokenizer) if isinstance(source, str) and source.strip() else None

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """The format in which it writes a call, if that is one that we know."""
        id, name = "a1b2c3d4e", "find"
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": {"sought": "it"}}}
        parameters = {"type": "object", "properties": {"sought": {"type": "string", "description": "What"}}}
        tool = {"type": "function", "function": {"name": name, "description": "Finds", "parameters": parameters}}
        messages: list[Message] = [
            {"role": "user", "content": "Find it"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "Found", "tool_call_id": id, "name": name},
        ]
        try:
            text = self.render(messages, tools=[tool])
        except RunawayError:
            raise
        except InputError:
            return None
        return next((each for each in FORMATS.values() if each.is_in(text, '{ "sought" : "it"')), None)

    def render(self, messages: Sequence[Message], /, **options: Any) -> str:
        """The prompt as text. The options are `continue_final_message` and variables for the template."""
        return self._render(_variables(messages, options))

    def encode(self, messages: Sequence[Message], /, **options: Any) -> list[int]:
        """The prompt as tokens, opening with one BOS if the model or the template wants it."""
        pattern = self._tokenizer.control_pattern
        variables = _map_strings(
            _variables(messages, options), lambda text: pattern.sub(lambda found: found[0].translate(self._mask), text)
        )
        parts = pattern.split(self._render(variables))

        # A template that joins or edits messages can splice a control token from harmless halves. Masking every opener
        # rules that out, but also hides tags such as </think> that templates look for, so it is only the fallback.
        blind = _map_strings(variables, self._blinded)
        if blind != variables:
            safe_parts = pattern.split(self._render(blind))
            if safe_parts[1::2] != parts[1::2]:
                parts = safe_parts

        parts[::2] = [part.translate(self._unmask) for part in parts[::2]]
        return self._tokenizer.encode_parts(parts, add_special=True)

    def _blinded(self, text: str) -> str:
        """JSON's escapes of the openers are masked too, since a template may decode them."""

        def masked(escape: re.Match[str]) -> str:
            mask = self._mask_symbols.get(int(escape[1] or "0", 16))
            return chr(mask) if mask else escape[0]

        return _JSON_ESCAPE.sub(masked, text).translate(self._mask_symbols)

    def _render(self, variables: dict[str, Any]) -> str:
        variables = self._defaults | variables
        if variables.get("continue_final_message"):
            return self._render_continued(variables)
        text = self._sandbox.call(self.source, variables)
        opening, closing = self.thought_tags
        is_thinking_off = variables.get("enable_thinking") is False and variables["add_generation_prompt"]
        if is_thinking_off and text.rstrip().endswith(opening):  # the template has no switch, and always opens one
            return f"{text}{closing}\n\n"
        return text

    def _render_continued(self, variables: dict[str, Any]) -> str:
        """The prompt ends as the last message does, and keeps that message's reasoning."""
        *earlier, last = variables["messages"]

        def up_to_cut(message: Message) -> str:
            open_ended = {"messages": [*earlier, message], "add_generation_prompt": False}
            text, cut, _ = self._sandbox.call(self.source, variables | open_ended).rpartition(_CUT)
            if not cut:
                raise InputError("the chat template leaves out the end of the last message, so it cannot be continued")
            return text.replace(_CUT, "")

        marked = self._with_thought_marked(last)
        text = up_to_cut(self._with_cut(marked or last))
        if marked is None or _THOUGHT_MARK in text:
            return text.replace(_THOUGHT_MARK, "")

        # The template drops finished reasoning, as is right for earlier turns. So it only opens this one.
        (opening, closing), written = self.thought_tags, last["content"]
        if closing not in written:
            written = f"{opening}\n{last['reasoning_content']}\n{closing}\n\n{written}"
        turn_start = up_to_cut({"role": last["role"], "content": _CUT})
        for tag in (closing, opening):  # of an empty thought, which some templates write in its place
            if turn_start.rstrip().endswith(tag):
                turn_start = turn_start.rstrip().removesuffix(tag)
        return f"{turn_start}{written}"

    def _with_thought_marked(self, message: Message) -> Message | None:
        """The message with a mark at the end of its finished thought, or None if it has none."""

        def marked(thought: str) -> str:
            end = len(thought.rstrip())  # templates trim the rest
            return thought[:end] + _THOUGHT_MARK + thought[end:]

        thought, closing, answer = message["content"].partition(self.thought_tags[1])
        if closing:
            return {**message, "content": marked(thought) + closing + answer}
        if message["content"] and message.get("reasoning_content"):
            return {**message, "reasoning_content": marked(message["reasoning_content"])}
        return None

    def _with_cut(self, message: Message) -> Message:
        """An unfinished thought goes where this template looks for one."""
        (opening, closing), content = self.thought_tags, message["content"]
        thought = None if content else message.get("reasoning_content")
        if content.lstrip().startswith(opening) and closing not in content:
            thought = content.lstrip().removeprefix(opening)
        if thought is None:
            return {**message, "content": f"{content}{_CUT}"}
        if "reasoning_content" in self.source:
            return {**message, "content": "", "reasoning_content": f"{thought}{_CUT}"}
        return {**message, "content": (content or f"{opening}\n{thought}") + _CUT}


def _variables(messages: Sequence[Message], options: Mapping[str, Any]) -> dict[str, Any]:
    # Templates ask whether `tools` is defined, and then fail on a None.
    given = {name: value for name, value in options.items() if value is not None}
    return dict(_map_strings({**given, "messages": messages}, _checked))


def _checked(text: str) -> str:
    check_text(text)
    return text


def _map_strings(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """A copy of JSON-like data with every string changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if depth == _MAX_DEPTH:
        raise InputError(f"the messages are nested more than {_MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        return {change(str(key)): _map_strings(each, change, depth + 1) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(each, change, depth + 1) for each in value]
    return value
