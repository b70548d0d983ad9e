"""Applies a model's chat template to messages, which gives the prompt as text or as tokens.

The template is untrusted, so it runs in a sandbox (renderer.py). The messages are untrusted too, so their text never
becomes a control token (masking.py).
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from treadle.workers.files.gguf.model_file import ModelFile
from treadle.workers.protocol.errors import InputError
from treadle.workers.protocol.reasoning import REASONING_STYLES, REASONING_TAGS
from treadle.workers.sandbox.parent import Sandbox, SandboxLimitError
from treadle.workers.text.chat.continuation import TemplateMessage, render_continuation
from treadle.workers.text.chat.masking import ControlTokenMasker
from treadle.workers.text.chat.repairs import repaired
from treadle.workers.text.chat.tool_calls.formats import TOOL_FORMATS, ToolFormat
from treadle.workers.text.tokenizer import Tokenizer, check_text

RENDER_FUNCTION = "treadle.workers.text.chat.renderer:render"  # what the sandbox runs
RENDER_CPU_SECONDS = 2.0
# A larger chat is rendered in a child process apart, so that no small one waits behind it. It gets more time, since
# some templates take time that is quadratic in the number of messages.
LARGE_CHAT_MESSAGES = 256
LARGE_RENDER_CPU_SECONDS = 20.0

_MAX_NESTING_DEPTH = 64


class ChatTemplate:
    """A Jinja chat template with its model's tokenizer. It is safe to share between threads.

    Every fault, a broken template's too, is an InputError when the template is used.
    """

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self.source = source
        self._repaired_source = repaired(source)
        mentioned_tags = ((opening, closing) for opening, closing in REASONING_TAGS if opening in source)
        self.reasoning_tags = next(mentioned_tags, REASONING_TAGS[0])
        self.rewrites_by_shape: dict[str, Any] = {}  # what fitting.py has found out about this template
        self._tokenizer = tokenizer
        self._masker = ControlTokenMasker(tokenizer)
        self._sandbox = Sandbox(RENDER_FUNCTION, "the chat template", RENDER_CPU_SECONDS)
        self._large_chat_sandbox = Sandbox(RENDER_FUNCTION, "the chat template", LARGE_RENDER_CPU_SECONDS)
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

    def close(self) -> None:
        """End the processes that render it, without waiting for the garbage collector."""
        self._sandbox.close()
        self._large_chat_sandbox.close()

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """The format in which the template writes a tool call, if it is a known one. A sample call shows which."""
        call_id = "a1b2c3d4e"
        name = "find"
        arguments = {"sought": "it"}
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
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
            if tool_format.has_call(prompt, name, arguments):
                return tool_format
        return None

    def render(self, messages: Sequence[TemplateMessage], /, **options: Any) -> str:
        """The prompt as text. The options are `continue_final_message` and variables for the template."""
        variables = _template_variables(messages, options)
        _masked_copies(variables, self._masker)  # for its checks
        return self._render(variables)

    def encode(self, messages: Sequence[TemplateMessage], /, **options: Any) -> list[int]:
        """The prompt as tokens, opening with one BOS if the model or the template wants it."""
        return self._tokenizer.encode_parts(self.render_parts(messages, **options), add_special=True)

    def render_parts(self, messages: Sequence[TemplateMessage], /, **options: Any) -> list[str]:
        """The prompt as plain texts that alternate with the template's own control tokens, ready to be tokenised."""
        split_at_controls = self._tokenizer.control_pattern.split  # gives plain texts at the even indices
        masked, fully_masked = _masked_copies(_template_variables(messages, options), self._masker)
        parts = split_at_controls(self._render(masked))

        # A template that joins or edits messages can splice a control token from harmless fragments. Masking every
        # opener (a control token's first character, such as "<") rules that out, but also hides tags such as </think>
        # that templates look for. So it is the fallback, for when the two renderings differ in their control tokens.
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
        prompt = self._run(variables)
        if not variables["add_generation_prompt"]:
            return prompt
        return prompt + self._missing_turn_start(prompt, is_reasoning_off=variables.get("enable_thinking") is False)

    def _run(self, variables: dict[str, Any]) -> str:
        is_large = len(variables["messages"]) > LARGE_CHAT_MESSAGES
        return (self._large_chat_sandbox if is_large else self._sandbox).call(self._repaired_source, variables)

    def _missing_turn_start(self, prompt: str, is_reasoning_off: bool) -> str:
        """What some templates leave unwritten where they open the assistant's turn."""
        style = REASONING_STYLES[self.reasoning_tags]
        if is_reasoning_off and prompt.rstrip().endswith(style.opening):
            return f"{style.closing}\n\n"  # The template has no switch, and always opens the reasoning.
        has_no_switch = style.opening in self.source and "enable_thinking" not in self.source
        if is_reasoning_off and has_no_switch and not style.ends_closed(prompt):
            return style.opening + style.closing  # The model would open it.
        if style.missing_turn_start and prompt.endswith(style.missing_turn_start[0]):
            return style.missing_turn_start[1]
        return ""

    def _render_continuation(self, variables: dict[str, Any]) -> str:
        *earlier_messages, last_message = variables["messages"]

        def render_ending_with(message: TemplateMessage) -> str:
            changes = {"messages": [*earlier_messages, message], "add_generation_prompt": False}
            return self._run(variables | changes)

        reads_reasoning_field = "reasoning_content" in self.source
        return render_continuation(
            last_message, render_ending_with, REASONING_STYLES[self.reasoning_tags], reads_reasoning_field
        )


def _template_variables(messages: Sequence[TemplateMessage], options: Mapping[str, Any]) -> dict[str, Any]:
    # Templates ask whether `tools` is defined, and then fail on a None.
    return {name: value for name, value in options.items() if value is not None} | {"messages": list(messages)}


def _masked_copies(value: Any, masker: ControlTokenMasker, depth: int = 0) -> tuple[Any, Any]:
    """Two copies of JSON-like data: with the control tokens in its strings and keys masked, and with all openers.

    Raises InputError for a string that is not valid text, and for data that is nested too deeply.
    """
    if isinstance(value, str):
        if not value.isascii():
            check_text(value)
        if not masker.needs_masks(value):
            return value, value
        masked = masker.mask_control_tokens(value)
        return masked, masker.mask_all_openers(masked)
    if depth == _MAX_NESTING_DEPTH:
        raise InputError(f"the messages are nested more than {_MAX_NESTING_DEPTH} deep")
    if isinstance(value, dict):
        masked_members = {}
        fully_masked_members = {}
        for key, item in value.items():
            masked_key, fully_masked_key = _masked_copies(str(key), masker)
            masked_members[masked_key], fully_masked_members[fully_masked_key] = _masked_copies(item, masker, depth + 1)
        return masked_members, fully_masked_members
    if isinstance(value, list | tuple):
        copies = [_masked_copies(item, masker, depth + 1) for item in value]
        return [masked for masked, _ in copies], [fully_masked for _, fully_masked in copies]
    return value, value
