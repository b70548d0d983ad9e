"""How each family of models writes tool calls. The grammar that enforces a format and its parser both come from here.

A turn's calls are written as

    marker  list_start  CALL  separator  CALL ...  list_end

and each CALL as one of the `call_prefixes`, the arguments as a JSON object, and one of the `call_suffixes`.

Each of these fields is a spelling. In it a space stands for any white space or none, NAME for a tool's name, and ID for
a call's id of nine letters and digits.
"""

import re
from dataclasses import dataclass
from functools import cached_property

JSON_WHITESPACE = " \t\r\n"
TOOL_NAME_PATTERN = "[A-Za-z0-9_.:/-]{1,128}"
CALL_ID_PATTERN = "[A-Za-z0-9]{9}"


@dataclass(frozen=True)
class ToolFormat:
    """One way to write tool calls."""

    marker: str  # announces the calls
    call_prefixes: tuple[str, ...]  # the ways to write what comes before a call's arguments
    call_suffixes: tuple[str, ...]  # and what comes after them
    separator: str | None  # between two calls. None where a turn holds one call at most
    list_start: str = ""
    list_end: str = ""
    is_marker_optional: bool = False  # a call that opens the answer needs no marker
    needs_short_ids: bool = False  # the template accepts only ids that match CALL_ID_PATTERN

    @property
    def markup_words(self) -> set[str]:
        """Every word of the spellings. Any of them may be a control token."""
        spellings = [
            self.marker,
            self.list_start,
            *self.call_prefixes,
            *self.call_suffixes,
            self.separator or "",
            self.list_end,
        ]
        return {word for spelling in spellings for word in spelling.split()}

    @cached_property
    def call_prefix_pattern(self) -> re.Pattern[str]:
        """Matches any of the `call_prefixes`. `matched_tool_name` gets the name from a match."""
        return re.compile("|".join(map(_spelling_pattern, self.call_prefixes)))

    def has_call(self, text: str, arguments_start: str) -> bool:
        """Whether the text holds a call in this format, whose arguments open with the spelling `arguments_start`."""
        opening = "" if self.is_marker_optional else _spelling_pattern(f"{self.marker} {self.list_start} ")
        arguments = _spelling_pattern(f" {arguments_start}")
        return bool(re.search(f"{opening}(?:{self.call_prefix_pattern.pattern}){arguments}", text))


def matched_tool_name(call_prefix: re.Match[str]) -> str:
    """The tool's name in a match of `call_prefix_pattern`, which has one group for each way to write the prefix."""
    return call_prefix[call_prefix.lastindex or 0]


def _spelling_pattern(spelling: str) -> str:
    """The regular expression for a spelling, with a group around the tool's name."""
    words = (CALL_ID_PATTERN if word == "ID" else re.escape(word) for word in re.split(" +", spelling))
    pattern = f"[{JSON_WHITESPACE}]*".join(words)
    return pattern.replace('"ID"', f'"{CALL_ID_PATTERN}"').replace("NAME", f"({TOOL_NAME_PATTERN})")


_JSON_CALL_PREFIX = '{ "name" : "NAME" , "arguments" :'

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
        call_suffixes=("",),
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
        separator=None,
        is_marker_optional=True,
    ),
}
