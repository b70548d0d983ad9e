"""A spelling is a piece of a model's markup. Both a parser's pattern and a grammar's expression are made from it.

In a spelling, a space stands for any white space or none, and ␣ for exactly one space. These words are placeholders:

    NAME    a tool's name           ID      a call's id, of nine letters and digits
    KEY     an argument's name      INDEX   a call's number
"""

import json
import re

JSON_WHITESPACE = " \t\r\n"
TOOL_NAME_PATTERN = "[A-Za-z0-9_.:/-]{1,128}"
CALL_ID_PATTERN = "[A-Za-z0-9]{9}"
GAP_LEXEME = r"/[ \t\r\n]{1,12}/"  # In a grammar, white space is bounded, or a small model fills its answer with it.

_PIECE = re.compile(r"( +|\b(?:NAME|KEY|ID|INDEX)\b)")
_VALUE_PATTERNS = {"ID": CALL_ID_PATTERN, "INDEX": "[0-9]{1,6}"}
_PATTERNS = _VALUE_PATTERNS | {
    "NAME": f"({TOOL_NAME_PATTERN})",
    "KEY": "(.+?)",
}
_NAME_ENDS = "(?=[^A-Za-z0-9_.:/-])"  # A name that ends a spelling is whole only once something else follows.


def spelling_pattern(spelling: str) -> str:
    """The regular expression for a spelling, with a group around any NAME or KEY."""

    def pattern(piece: str) -> str:
        if piece.startswith(" "):
            return f"[{JSON_WHITESPACE}]*"
        return _PATTERNS.get(piece) or re.escape(piece.replace("␣", " "))

    return "".join(map(pattern, _pieces(spelling))) + (_NAME_ENDS if spelling.endswith("NAME") else "")


def spelling_lark(spelling: str, gap: str, name: str = "") -> str:
    """The Lark for a spelling. `gap` is the Lark for a space in it, and `name` that for its NAME or KEY."""

    def expression(piece: str) -> str:
        if piece.startswith(" "):
            return gap
        if piece in _VALUE_PATTERNS:
            return f"/{_VALUE_PATTERNS[piece]}/"
        return name if piece in ("NAME", "KEY") else lark_string(piece.replace("␣", " "))

    return " ".join(map(expression, _pieces(spelling)))


def lark_string(literal_text: str) -> str:
    """A string in Lark that matches exactly this text."""
    return json.dumps(literal_text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _pieces(spelling: str) -> list[str]:
    return [piece for piece in _PIECE.split(spelling) if piece]
