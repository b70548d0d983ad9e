"""Applies a model's chat template to messages, which gives the prompt as text or as tokens.

The template is untrusted, so it runs in a sandbox (renderer.py). The messages are untrusted too, so their text never
becomes a control token (masking.py).
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.protocol.errors import InputError
from treadle.workers.protocol.reasoning import REASONING_TAGS
from treadle.workers.sandbox.parent import Sandbox, SandboxLimitError
from treadle.workers.text.chat.continuation import TemplateMessage, render_continuation
from treadle.workers.text.chat.masking import ControlTokenMasker
from treadle.workers.text.chat.tool_formats import TOOL_FORMATS, ToolFormat
from treadle.workers.text.tokenizer import Tokenizer, check_text

RENDER_FUNCTION = "treadle.workers.text.chat.renderer:render"  # what the sandbox runs

_MAX_NESTING_DEPTH = 64


class ChatTemplate:
    """A Jinja chat template with its model's tokenizer. It is safe to share between threads.

    Every fault, a broken template's too, is an InputError when the template is used.
    """

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        mentioned_tags = ((opening, closing) for opening, closing in REASONING_TAGS if opening in source)
        self.reasoning_tags = next(mentioned_tags, REASONING_TAGS[0])
        self._tokenizer = tokenizer
        self._masker = ControlTokenMasker(tokenizer)
        self._sandbox = Sandbox(RENDER_FUNCTION, "the chat template")
        vocabulary = tokenizer.vocabulary
        self._default_variables = {
            "add_generation_prompt": True,
            "bos_token": "" if vocabulary.bos_id is None else vocabulary.control_tokens[vocabulary.bos_id],
            "eos_token": "" if vocabulary.eos_id is None else vocabulary.control_tokens[vocabulary.eos_id],
        }

    @classmethod
    def from_file(cls, file: ModelFile, tokenizer: Tokenizer, source: str | None = None) -> Self | None:
        """The file's template, or None if it has none. `source` overrides the file's own."""
        source = source or file.metadata.get("tokenizer.chat_template")
        if isinstance(source, str) and source.strip():
            return cls(source, tokenizer)
        return None

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """The format in which the template writes a tool call, if it is a known one. A sample call shows which."""
        call_id = "a1b2c3d4e"
        name = "find"
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": {"sought": "it"}}}
        parameters = {"type": "object", "properties": {"sought": {"type": "string", "description": "What"}}}
        tool = {"type": "function", "function": {"name": name, "description": "Finds", "parameters": parameters}}
        messages: list[TemplateMessage] = [
            {"role": "user", "content": "Find it"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "Found", "tool_call_id": call_id, "name": name},
        ]
        try:
            prompt = self.render(messages, tools=[tool])
        except SandboxLimitError:
            raise
        except InputError:
            return None
        for tool_format in TOOL_FORMATS.values():
            if tool_format.has_call(prompt, '{ "sought" : "it"'):
                return tool_format
        return None

    def render(self, messages: Sequence[TemplateMessage], /, **options: Any) -> str:
        """The prompt as text. The options are `continue_final_message` and variables for the template."""
        return self._render(_template_variables(messages, options))

    def encode(self, messages: Sequence[TemplateMessage], /, **options: Any) -> list[int]:
        """The prompt as tokens, opening with one BOS if the model or the template wants it."""
        return self._tokenizer.encode_parts(self.render_parts(messages, **options), add_special=True)

    def render_parts(self, messages: Sequence[TemplateMessage], /, **options: Any) -> list[str]:
        """The prompt as plain texts that alternate with the template's own control tokens, ready to be tokenised."""
        split_at_controls = self._tokenizer.control_pattern.split  # gives plain texts at the even indices
        masked = _map_strings(_template_variables(messages, options), self._masker.mask_control_tokens)
        parts = split_at_controls(self._render(masked))

        # A template that joins or edits messages can splice a control token from harmless fragments. Masking every
        # opener (a control token's first character, such as "<") rules that out, but also hides tags such as </think>
        # that templates look for. So it is the fallback, for when the two renderings differ in their control tokens.
        fully_masked = _map_strings(masked, self._masker.mask_all_openers)
        if fully_masked != masked:
            safe_parts = split_at_controls(self._render(fully_masked))
            if safe_parts[1::2] != parts[1::2]:
                parts = safe_parts

        parts[::2] = [self._masker.unmask(text) for text in parts[::2]]
        return parts

    def _render(self, variables: dict[str, Any]) -> str:
        variables = self._default_variables | variables
        if variables.get("continue_final_message"):
            return self._render_continuation(variables)
        prompt = self._sandbox.call(self.source, variables)
        opening_tag, closing_tag = self.reasoning_tags
        is_reasoning_off = variables.get("enable_thinking") is False and variables["add_generation_prompt"]
        if is_reasoning_off and prompt.rstrip().endswith(opening_tag):
            # The template has no switch, and always opens the reasoning. So it is closed at once.
            return f"{prompt}{closing_tag}\n\n"
        return prompt

    def _render_continuation(self, variables: dict[str, Any]) -> str:
        *earlier_messages, last_message = variables["messages"]

        def render_ending_with(message: TemplateMessage) -> str:
            changes = {"messages": [*earlier_messages, message], "add_generation_prompt": False}
            return self._sandbox.call(self.source, variables | changes)

        reads_reasoning_field = "reasoning_content" in self.source
        return render_continuation(last_message, render_ending_with, self.reasoning_tags, reads_reasoning_field)


def _template_variables(messages: Sequence[TemplateMessage], options: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the messages and options, in which every string has been checked to be valid text."""
    # Templates ask whether `tools` is defined, and then fail on a None.
    given = {name: value for name, value in options.items() if value is not None}
    return dict(_map_strings({**given, "messages": messages}, _checked_text))


def _checked_text(text: str) -> str:
    check_text(text)
    return text


def _map_strings(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """A copy of JSON-like data with every string changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if depth == _MAX_NESTING_DEPTH:
        raise InputError(f"the messages are nested more than {_MAX_NESTING_DEPTH} deep")
    if isinstance(value, Mapping):
        return {change(str(key)): _map_strings(item, change, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change, depth + 1) for item in value]
    return value
