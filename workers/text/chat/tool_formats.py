"""How models write tool calls. The grammar that enforces a format and the reader that parses it both come from here.

Calls are written as: marker, start, then head, arguments and tail for each with a joint between two, and end. In these
spellings a space stands for any white space or none, NAME for a tool's name, and ID for nine letters and digits.
"""

import re
from dataclasses import dataclass
from functools import cached_property

WHITE = " \t\r\n"
NAME = "[A-Za-z0-9_.:/-]{1,128}"
ID = "[A-Za-z0-9]{9}"


@dataclass(frozen=True)
class ToolFormat:
    marker: str
    heads: tuple[str, ...]
    tails: tuple[str, ...]
    joint: str | None  # None where a turn holds one call at most
    start: str = ""
    end: str = ""
    bare: bool = False  # a call that opens the answer needs no marker
    short_ids: bool = False  # the template accepts only ids that match ID

    @property
    def words(self) -> set[str]:
        """Any of them may be a control token."""
        return set(" ".join([self.marker, self.start, *self.heads, *self.tails, self.joint or "", self.end]).split())

    @cached_property
    def head(self) -> re.Pattern[str]:
        """Its last group to match is the name."""
        return re.compile("|".join(map(_pattern, self.heads)))

    def is_in(self, text: str, arguments: str) -> bool:
        """Whether the text holds a call whose arguments open with these words."""
        opening = "" if self.bare else _pattern(f"{self.marker} {self.start} ")
        return bool(re.search(f"{opening}(?:{self.head.pattern}){_pattern(f' {arguments}')}", text))


def _pattern(spelling: str) -> str:
    words = (ID if word == "ID" else re.escape(word) for word in re.split(" +", spelling))
    return f"[{WHITE}]*".join(words).replace('"ID"', f'"{ID}"').replace("NAME", f"({NAME})")


_JSON_HEAD = '{ "name" : "NAME" , "arguments" :'

FORMATS = {
    "hermes": ToolFormat("<tool_call>", (_JSON_HEAD,), ("} </tool_call>",), "<tool_call>"),
    "mistral": ToolFormat("[TOOL_CALLS]", (_JSON_HEAD,), ("}", ', "id" : "ID" }'), ",", "[", "]", short_ids=True),
    "mistral-args": ToolFormat(
        "[TOOL_CALLS]", ("NAME [ARGS]", "NAME [CALL_ID] ID [ARGS]"), ("",), "[TOOL_CALLS]", short_ids=True
    ),
    "llama3": ToolFormat(
        "<|python_tag|>",
        ('{ "name" : "NAME" , "parameters" :', '{ "type" : "function" , "name" : "NAME" , "parameters" :'),
        ("}",),
        None,
        bare=True,
    ),
}
