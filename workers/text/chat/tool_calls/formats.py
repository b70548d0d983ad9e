"""How each family of models writes tool calls. The grammar that enforces a format and its parser both come from here.

A turn's calls are written as

    marker  list_start  CALL  separator  CALL ...  list_end

and each CALL as one of the `call_prefixes`, the arguments, and one of the `call_suffixes`. The marker is plain text.
The others are spellings, which spelling.py explains.
"""

import json
import re
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

from treadle.workers.protocol.reasoning import HARMONY_TAGS, REASONING_STYLES
from treadle.workers.text.chat.tool_calls.argument_readers import arguments_reader
from treadle.workers.text.chat.tool_calls.notations import NOTATIONS
from treadle.workers.text.chat.tool_calls.spelling import spelling_pattern
from treadle.workers.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class ToolFormat:
    """One way to write tool calls."""

    marker: str  # announces the calls
    call_prefixes: tuple[str, ...]  # the ways to write what comes before a call's arguments
    call_suffixes: tuple[str, ...] = ("",)  # and what comes after them
    separator: str | None = None  # between two calls. None where a turn holds one call at most
    list_start: str = ""
    list_end: str = ""
    notation: str | None = None  # of the arguments: a key of `NOTATIONS`, or None for a JSON object
    is_marker_optional: bool = False  # a call that opens the answer needs no marker
    bare_marker: str = ""  # all that the call prefix has before NAME, if that too announces a call
    may_interrupt_reasoning: bool = False  # the marker also ends reasoning that was not closed
    needs_short_ids: bool = False  # the template accepts only ids that match CALL_ID_PATTERN
    has_harmony_template: bool = False  # which needs the messages and tools in a form of its own

    @property
    def markup(self) -> str:
        """All of its spellings together. Any control token in this text may be a part of a call."""
        notation = astuple(NOTATIONS[self.notation]) if self.notation else ()
        spellings = (self.marker, self.list_start, *self.call_prefixes, *self.call_suffixes, self.separator or "")
        return " ".join((*spellings, self.list_end, *notation))

    @cached_property
    def first_call_pattern(self) -> re.Pattern[str]:
        """Matches from where the calls begin to the first one's arguments. `matched_tool_name` reads a match."""
        return re.compile(rf"\s*(?:{re.escape(self.marker)})?{self._prefix_pattern(self.list_start)}")

    @cached_property
    def next_call_pattern(self) -> re.Pattern[str]:
        """The same for a later call, from its separator."""
        return re.compile(self._prefix_pattern(self.separator or ""))

    def has_call(self, text: str, name: str, arguments: dict[str, Any]) -> bool:
        """Whether the text holds this call, written in this format."""
        marker = "" if self.is_marker_optional else re.escape(self.marker)
        for prefix in re.finditer(marker + self._prefix_pattern(self.list_start), text):
            if matched_tool_name(prefix) == name:
                with suppress(ValueError):
                    if json.loads(arguments_reader(self.notation, {}).push(text[prefix.end() :])) == arguments:
                        return True
        return False

    def _prefix_pattern(self, lead: str) -> str:
        prefixes = "|".join(map(spelling_pattern, self.call_prefixes))
        return f"{spelling_pattern(f' {lead} ')}(?:{prefixes})"


def matched_tool_name(call_start: re.Match[str]) -> str:
    """The tool's name in a match of a call's start, which has one group for each way to write the prefix."""
    return call_start[call_start.lastindex or 0]


def control_tokens_in(markup: str, vocabulary: Vocabulary) -> set[int]:
    """The control tokens whose text is a part of this markup, other than those that end an answer."""
    controls = vocabulary.control_tokens.items()
    return {token for token, text in controls if text and text in markup} - vocabulary.end_token_ids


def all_markup() -> str:
    """The markup of every format of calls and of reasoning."""
    reasoning = [text for style in REASONING_STYLES.values() for text in (*style.tags, *style.content_headers)]
    return " ".join([*reasoning, *(tool_format.markup for tool_format in TOOL_FORMATS.values())])


def _deepseek_markup(block: str) -> ToolFormat:
    """The format of DeepSeek V3.2 and V4, which differ in the name of the block around the calls."""
    return ToolFormat(
        marker=f"<｜DSML｜{block}>",
        call_prefixes=('<｜DSML｜invoke␣name="NAME">',),
        separator="",
        list_end=f"</｜DSML｜{block}>",
        notation="dsml",
    )


_JSON_CALL_PREFIX = '{ "name" : "NAME" , "arguments" :'
_HARMONY_CONTENT_TYPES = ("", "␣json", "␣<|constrain|>json", "<|constrain|>json")

TOOL_FORMATS = {
    "hermes": ToolFormat(
        marker="<tool_call>",
        call_prefixes=(_JSON_CALL_PREFIX,),
        call_suffixes=("} </tool_call>",),
        separator="<tool_call>",
    ),
    "mistral": ToolFormat(
        marker="[TOOL_CALLS]",
        call_prefixes=(_JSON_CALL_PREFIX,),
        call_suffixes=("}", ', "id" : "ID" }'),
        separator=",",
        list_start="[",
        list_end="]",
        needs_short_ids=True,
    ),
    "mistral-args": ToolFormat(
        marker="[TOOL_CALLS]",
        call_prefixes=("NAME [ARGS]", "NAME [CALL_ID] ID [ARGS]"),
        separator="[TOOL_CALLS]",
        needs_short_ids=True,
    ),
    "llama3": ToolFormat(
        marker="<|python_tag|>",
        call_prefixes=(
            '{ "name" : "NAME" , "parameters" :',
            '{ "type" : "function" , "name" : "NAME" , "parameters" :',
        ),
        call_suffixes=("}",),
        is_marker_optional=True,
    ),
    "qwen-xml": ToolFormat(
        marker="<tool_call>",
        call_prefixes=("<function=NAME>",),
        call_suffixes=("</tool_call>", ""),
        separator="<tool_call>",
        notation="qwen",
        bare_marker="<function=",
        may_interrupt_reasoning=True,
    ),
    "glm": ToolFormat(marker="<tool_call>", call_prefixes=("NAME",), separator="<tool_call>", notation="glm"),
    "gemma4": ToolFormat(
        marker="<|tool_call>",
        call_prefixes=("call:NAME",),
        call_suffixes=("<tool_call|>",),
        separator="<|tool_call>",
        notation="gemma",
    ),
    # In gpt-oss's Harmony, a call is a message of its own. It ends with an end token.
    "harmony": ToolFormat(
        marker=HARMONY_TAGS[1],
        call_prefixes=tuple(
            f"{header}{content_type}<|message|>"
            for header in ("to=functions.NAME<|channel|>commentary", "<|channel|>commentary␣to=functions.NAME")
            for content_type in _HARMONY_CONTENT_TYPES
        ),
        is_marker_optional=True,
        has_harmony_template=True,
    ),
    "deepseek-r1": ToolFormat(
        marker="<｜tool▁calls▁begin｜>",
        call_prefixes=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME ```json",),
        call_suffixes=("``` <｜tool▁call▁end｜>",),
        separator="",
        list_end="<｜tool▁calls▁end｜>",
    ),
    "deepseek-v3.1": ToolFormat(
        marker="<｜tool▁calls▁begin｜>",
        call_prefixes=("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",),
        call_suffixes=("<｜tool▁call▁end｜>",),
        separator="",
        list_end="<｜tool▁calls▁end｜>",
    ),
    "deepseek-v3.2": _deepseek_markup("function_calls"),
    "deepseek-v4": _deepseek_markup("tool_calls"),
    "kimi": ToolFormat(
        marker="<|tool_calls_section_begin|>",
        call_prefixes=("<|tool_call_begin|> functions.NAME:INDEX <|tool_call_argument_begin|>",),
        call_suffixes=("<|tool_call_end|>",),
        separator="",
        list_end="<|tool_calls_section_end|>",
        may_interrupt_reasoning=True,
    ),
    "lfm2": ToolFormat(
        marker="<|tool_call_start|>",
        call_prefixes=("NAME",),
        separator=",",
        list_start="[",
        list_end="] <|tool_call_end|>",
        notation="python",
    ),
}
