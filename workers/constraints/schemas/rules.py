"""Collects the Lark of one schema, and writes the rules for members that commas separate.

Names in capitals are lexemes. White space is part of the punctuation's lexemes, so it cannot come twice in a row.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.workers.text.chat.tool_calls.spelling import lark_string

MAX_UNORDERED_MEMBERS = 64  # `in_any_order` needs a bit for each member, and a Lark rule's parameter has this many.

# A space, or a new line with six levels of indentation at most. A small model would fill its answer with any more.
_GAP = r"( |\r?\n( {0,24}|\t{1,6}))?"
_PUNCTUATION = {
    "COMMA": f"/ ?,{_GAP}/",
    "COLON": "/ ?: ?/",
    "OPEN_OBJECT": rf"/\{{{_GAP}/",
    "CLOSE_OBJECT": rf"/{_GAP}\}}/",
    "EMPTY_OBJECT": rf"/\{{{_GAP}\}}/",
    "OPEN_ARRAY": rf"/\[{_GAP}/",
    "CLOSE_ARRAY": rf"/{_GAP}\]/",
    "EMPTY_ARRAY": rf"/\[{_GAP}\]/",
}


class Member(NamedTuple):
    """An object's key with its value, or an array's item."""

    expression: str
    is_required: bool


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def literal(value: Any) -> str:
    """A Lark string that matches the value's JSON."""
    return lark_string(json_text(value))


def repeat(least: int, most: int | None) -> str:
    """The suffix that repeats an expression, in Lark or in a regular expression."""
    if most is None:
        return f"{{{least},}}" if least else "*"
    return f"{{{least},{most}}}"


def separated(expression: str, least: int, most: int | None, separator: str = "COMMA") -> str:
    """From `least` to `most` of an expression with commas between, but one at least."""
    if most == 1:
        return expression
    return f"{expression} ({separator} {expression}){repeat(max(least - 1, 0), None if most is None else most - 1)}"


def enclosed(container: str, body: str, may_be_empty: bool) -> str:
    """The body, if there is one, between the brackets of an "ARRAY" or an "OBJECT"."""
    alternatives = [f"OPEN_{container} {body} CLOSE_{container}"] if body else []
    return " | ".join([*alternatives, f"EMPTY_{container}"] if may_be_empty else alternatives)


class LarkRules:
    """The rules and lexemes of one grammar."""

    def __init__(self) -> None:
        self._definitions = dict(_PUNCTUATION)
        self._lexeme_names: dict[str, str] = {}

    def text(self, start: str) -> str:
        return "".join(f"{name}: {body}\n" for name, body in {"start": start, **self._definitions}.items())

    def lexeme(self, expression: str) -> str:
        """The name of a lexeme for the expression. Equal expressions share one."""
        if expression not in self._lexeme_names:
            name = f"LEXEME_{len(self._definitions)}"
            self._lexeme_names[expression] = name
            self._definitions[name] = expression
        return self._lexeme_names[expression]

    def rule(self, expression: str) -> str:
        """The name of a new rule."""
        name = f"rule_{len(self._definitions)}"
        self._definitions[name] = expression
        return name

    def reserve(self) -> str:
        """The name of a new rule, which matches nothing until `define` is called. Rules can recurse through it."""
        return self.rule(self.lexeme('"a" & "b"'))

    def define(self, name: str, expression: str) -> None:
        self._definitions[name] = expression

    def either(self, names: Sequence[str]) -> str:
        """A name for any of the named rules and lexemes. The lexemes become one, which is less work for the parser."""
        names = list(dict.fromkeys(names))
        lexemes = [name for name in names if name.isupper()]
        if len(lexemes) > 1:
            names = [self.lexeme(" | ".join(lexemes)), *(name for name in names if not name.isupper())]
        return names[0] if len(names) == 1 else self.rule(" | ".join(names))

    def in_order(self, members: Sequence[Member], separator: str = "COMMA") -> str:
        """One or more of the members, in their order, with all that are required.

        The list is halved, since a chain of rules as long as a large object would overflow llguidance's stack.
        """
        if all(member.is_required for member in members) or len(members) == 1:
            return f" {separator} ".join(member.expression for member in members)
        front, back = members[: len(members) // 2], members[len(members) // 2 :]
        back_rule = self.rule(self.in_order(back, separator))
        needs_back = any(member.is_required for member in back)
        expression = f"{self.in_order(front, separator)} ({separator} {back_rule}){'' if needs_back else '?'}"
        if not any(member.is_required for member in front):
            expression += f" | {back_rule}"
        return self.rule(expression)

    def in_any_order(
        self, members: Sequence[Member], least: int = 0, most: int | None = None, separator: str = "COMMA"
    ) -> str:
        """One or more of the members, each once, with `least` to `most` of the optional ones.

        A member may come once the required members listed before it have come. The rules carry a bit for each member
        that has been written, and the optional members have the low bits.
        """
        optional_count = sum(not member.is_required for member in members)
        optional_bits = f"[0:{optional_count}]"
        bits = {False: iter(range(optional_count)), True: iter(range(optional_count, len(members)))}
        first = self.reserve()  # Its number keeps the names below unique.
        rest = f"{first}_rest"
        steps = []
        are_required_written = "true"  # Lark's condition that the required members so far have been written
        for member in members:
            bit = next(bits[member.is_required])
            condition = f"and(bit_clear({bit}), {are_required_written})"
            if member.is_required:
                are_required_written = f"bit_set({bit})"
            elif most is not None and most < optional_count:
                condition = f"and({condition}, bit_count_lt({optional_bits}, {most}))"
            steps.append(f"{self.rule(member.expression)} {rest}::set_bit({bit}) %if {condition}")
        may_end = are_required_written
        if least > 0:
            may_end = f"and({may_end}, bit_count_ge({optional_bits}, {least}))"
        self.define(f"{first}_first::_", "\n    | ".join(steps))
        self.define(f"{rest}::_", "\n    | ".join([f'"" %if {may_end}', *(f"{separator} {step}" for step in steps)]))
        self.define(first, f"{first}_first::0x0")
        return first
