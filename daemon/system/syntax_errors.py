"""Names the likely cause of a syntax error in TOML or JSON, where the parser's own words would not lead to it.

Text that is pasted from a web page or a word processor brings Markdown fences, and characters that look like others.
A hint names at most one character of the file, so it is safe for a file that holds secrets.
"""

import json
import re
import unicodedata

# Unicode's categories for spaces, line separators, invisible marks, curly quotes and dashes.
_LOOKALIKE_CATEGORIES = ("Zs", "Zl", "Zp", "Cf", "Pi", "Pf", "Pd")
_CURLY_QUOTE = "[\u2018\u2019\u201c\u201d]"


def syntax_hint(line: str, column: int) -> str:
    """A hint to append to the message for an error at this column (from 1) of a line. Empty if no cause shows."""
    if line.lstrip().startswith("```"):
        return ": the line is a Markdown fence, so delete it"
    if hint := lookalike_hint(line[column - 1 : column]):
        return hint
    has_open_string = line.count('"') % 2 == 1  # which a curly quote may have been meant to close
    return lookalike_hint("".join(re.findall(_CURLY_QUOTE, line))) if has_open_string else ""


def json_syntax_hint(error: json.JSONDecodeError) -> str:
    """`syntax_hint` for an error of the json module, which also knows what other languages allow and JSON does not."""
    before = error.doc[: error.pos].rstrip()
    after = error.doc[error.pos :]
    if after.startswith(("//", "/*", "#")):
        return ": JSON has no comments"
    if before.endswith(",") and after.startswith(("]", "}")):  # From Python 3.13 on, the error says so itself.
        return ": JSON allows no trailing comma"
    return syntax_hint(error.doc.split("\n")[error.lineno - 1], error.colno)


def lookalike_hint(text: str) -> str:
    """The end of a message that names the first character of `text` that is invisible or looks like another, if any."""
    character = next(filter(_is_lookalike, text), None)
    if character is None:
        return ""
    return f": the line has the character U+{ord(character):04X} {unicodedata.name(character)}, so retype it"


def toml_error_place(text: str, error: Exception) -> tuple[str, int]:
    """The line of `text` that an error of tomllib is about, and the column in it, from 1."""
    if position := re.search(r"\(at line (\d+), column (\d+)\)$", str(error)):
        return text.split("\n")[int(position[1]) - 1], int(position[2])
    last_line = text.rstrip().rpartition("\n")[2]
    return last_line, len(last_line) + 1


def _is_lookalike(character: str) -> bool:
    if character.isascii():
        return False
    return character == "\N{MINUS SIGN}" or unicodedata.category(character) in _LOOKALIKE_CATEGORIES
