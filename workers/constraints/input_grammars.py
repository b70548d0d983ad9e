"""Turns the grammar of a custom tool's input into a pattern. It runs in the `Sandbox` of translator.py.

In OpenAI's Responses API, a custom tool takes free text, under a regular expression or a grammar in Lark. A model
writes that text as a string argument, so the grammar becomes the argument's `pattern`. A rule that refers to itself is
followed to a fixed depth, since a pattern cannot recurse.
"""

import json
import re
from collections import Counter
from typing import Literal, NamedTuple

from treadle.workers.constraints.schemas.faults import SchemaError

INPUT_ARGUMENT = "input"
MAX_RECURSION = 3  # how often a rule may occur within itself
MAX_PATTERN_CHARACTERS = 1 << 15

_NOTHING = None  # the pattern of a rule that has recursed too deeply, which no text matches
_TOKEN = re.compile(
    r"""\s+ | (?://|\#).* | ->\s*\w+
    | (?P<token>"(?:[^"\\]|\\.)*"i? | /(?:[^/\\]|\\.)+/[is]* | [\w-]+ | \.\. | [~{][\d\s.,]+\}? | \S)""",
    re.VERBOSE,
)
_DEFINITION = re.compile(r"[?!]?(\w+)(?:\.-?\d+)?\s*:(.*)", re.DOTALL)
_IMPORT = re.compile(r"%import\s+common\s*(?:\.(\w+)(?:\s*->\s*(\w+))?|\(([\w\s,]+)\))")
_INTEGER = "[0-9]+"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"(?:{_INTEGER}[eE][-+]?{_INTEGER}|{_DECIMAL}(?:[eE][-+]?{_INTEGER})?)"
# The terminals that a grammar can import from Lark's `common`.
_COMMON_TERMINALS = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": _INTEGER,
    "SIGNED_INT": f"[-+]?{_INTEGER}",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[-+]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|{_INTEGER}",
    "SIGNED_NUMBER": f"[-+]?(?:{_FLOAT}|{_INTEGER})",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


class InputGrammar(NamedTuple):
    """A custom tool's grammar, as the client gave it."""

    syntax: Literal["lark", "regex"]
    definition: str

    def pattern(self) -> str:
        """A JSON schema's `pattern` for the texts that it matches. Raises `SchemaError`."""
        try:
            body = _LarkExpander(self.definition).pattern() if self.syntax == "lark" else self.definition
        except RecursionError:
            raise SchemaError("has a grammar that is nested too deeply") from None
        return f"^(?:{body})$"


class _LarkExpander:
    """Writes one Lark grammar as a regular expression, by putting each rule's body in place of its name."""

    def __init__(self, lark: str) -> None:
        self._bodies: dict[str, list[str]] = {}  # each rule's and terminal's tokens
        self._ignored: list[list[str]] = []
        self._depths: Counter[str] = Counter()  # how often each rule is being expanded
        self._gap = ""  # the pattern of what is ignored between terminals
        for statement in re.split(r"\n(?![ \t]*\|)", lark):
            self._read_statement(statement.strip())

    def pattern(self) -> str:
        if self._ignored:
            self._gap = f"(?:{'|'.join(self._expand(tokens, in_terminal=True) or '' for tokens in self._ignored)})*"
        pattern = self._named("start", in_terminal=False)
        if pattern is _NOTHING:
            raise SchemaError("has a grammar that matches no text")
        return pattern + self._gap

    def _read_statement(self, statement: str) -> None:
        if imported := _IMPORT.match(statement):
            for name in re.findall(r"\w+", imported[1] or imported[3]):
                if name not in _COMMON_TERMINALS:
                    raise SchemaError(f"has a grammar that imports the unknown common.{name[:64]}")
                self._bodies[imported[2] or name] = [f"/{_COMMON_TERMINALS[name]}/"]
        elif statement.startswith("%ignore"):
            self._ignored.append(_tokens(statement.removeprefix("%ignore")))
        elif definition := _DEFINITION.fullmatch(statement):
            self._bodies[definition[1]] = _tokens(definition[2])
        elif _tokens(statement):
            raise SchemaError(f"has a grammar with a line that is not supported: {statement[:80]!r}")

    def _named(self, name: str, in_terminal: bool) -> str | None:
        if name not in self._bodies:
            raise SchemaError(f"has a grammar that does not define {name[:64]!r}")
        if self._depths[name] == MAX_RECURSION:
            return _NOTHING
        self._depths[name] += 1
        is_terminal = name.isupper()
        pattern = self._expand(self._bodies[name], in_terminal or is_terminal)
        self._depths[name] -= 1
        return self._gap + pattern if pattern and is_terminal and not in_terminal else pattern

    def _expand(self, tokens: list[str], in_terminal: bool) -> str | None:
        return self._alternatives(["", *reversed(tokens)], "", in_terminal)

    def _alternatives(self, stack: list[str], closing: str, in_terminal: bool) -> str | None:
        """Read sequences up to the token `closing`. `stack` has the next token last, and an empty one for the end."""
        sequences: list[list[str | None]] = [[]]
        while (token := stack.pop()) != closing:
            if token == "|":
                sequences.append([])
            else:
                sequences[-1].append(_repeated(self._atom(token, stack, in_terminal), stack))
        possible = ["".join(filter(None, parts)) for parts in sequences if _NOTHING not in parts]
        if sum(map(len, possible)) > MAX_PATTERN_CHARACTERS:
            raise SchemaError(f"has a grammar that expands to more than {MAX_PATTERN_CHARACTERS} characters")
        return f"(?:{'|'.join(possible)})" if possible else _NOTHING

    def _atom(self, token: str, stack: list[str], in_terminal: bool) -> str | None:
        gap = "" if in_terminal else self._gap
        if token == "(":
            return self._alternatives(stack, ")", in_terminal)
        if token == "[":
            return f"(?:{self._alternatives(stack, ']', in_terminal) or ''})?"
        if token.startswith("/") and len(token) > 1:
            body, _, flags = token[1:].rpartition("/")
            return f"{gap}(?{flags}:{body})"
        if token.startswith('"') and stack[-1] == "..":
            stack.pop()
            return f"{gap}[{_escaped_string(token)}-{_escaped_string(stack.pop())}]"
        if token.startswith('"'):
            return f"{gap}(?{'i' if token.endswith('i') else ''}:{_escaped_string(token)})"
        if re.match(r"\w", token):
            return self._named(token, in_terminal)
        raise SchemaError(f"has a grammar that is not valid at {token[:64] or 'the end of a line'!r}")


def _tokens(text: str) -> list[str]:
    return [match["token"] for match in _TOKEN.finditer(text) if match["token"]]


def _repeated(pattern: str | None, stack: list[str]) -> str | None:
    """The pattern with the repeat that follows it, if one does: `?`, `*`, `+`, `~2..5` or `{2,5}`."""
    if not stack[-1].startswith(("?", "*", "+", "~", "{")):
        return pattern
    repeat = stack.pop()
    if repeat.startswith(("~", "{")):
        bounds = re.sub(r"[~{}\s]", "", repeat).replace("..", ",")
        repeat = f"{{0{bounds}}}" if bounds.startswith(",") else f"{{{bounds}}}"
    if pattern is _NOTHING:
        return "" if repeat.startswith(("?", "*", "{0")) else _NOTHING
    return f"(?:{pattern}){repeat}"


def _escaped_string(token: str) -> str:
    """The pattern for a string in Lark, whose escapes are JSON's."""
    try:
        return re.escape(str(json.loads(token.removesuffix("i"), strict=False)))
    except ValueError:
        raise SchemaError(f"has a grammar with a string that is not valid: {token[:64]!r}") from None
