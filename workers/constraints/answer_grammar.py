"""The grammar of a chat's answer that holds a thought or tool calls, in llguidance's Lark.

Its lexer is greedy and never backs up. So where free text may come, whatever competes with it is a single lexeme, and
the text is defined as everything that the competitor does not match.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from treadle.workers.text.chat.answer_parser import AnswerFormat
from treadle.workers.text.chat.tool_formats import ID, ToolFormat

_COMMON = {
    "ANY": "/(?s:.*)/",
    "SOME": "/(?s:.+)/",
    "WHITE": r"/[ \t\r\n]*/",
    "GAP": r"/[ \t\r\n]{1,12}/",  # bounded, or a small model fills its answer with it
}


@dataclass(frozen=True, slots=True)
class ToolCallRules:
    arguments: tuple[str, ...] = ()  # a Lark expression for each of the shape's names
    required: bool = False
    parallel: bool = True


def answer_grammar(shape: AnswerFormat, calls: ToolCallRules, content: str, controls: Mapping[str, int]) -> str:
    """`content` is the content's own grammar, if it has one. `controls` are the words that are control tokens."""
    return _Writer(shape, calls, controls).write(content)


def _literal(word: str) -> str:
    return json.dumps(word, ensure_ascii=False)


class _Writer:
    def __init__(self, shape: AnswerFormat, calls: ToolCallRules, controls: Mapping[str, int]) -> None:
        self._shape, self._calls, self._controls = shape, calls, controls
        self._rules = dict(_COMMON)

    def write(self, content: str) -> str:
        shape, form = self._shape, self._shape.format
        is_free = not (content or self._calls.required)
        choices = []
        if form and shape.names:
            choices = self._call_rules(form, bare=form.bare and is_free)
        if is_free:
            choices += self._prose(form)
        elif not self._calls.required:
            self._rules["content"] = f"%lark {{\n{content}\n}}"
            choices.append("content")
        if form and shape.names and not is_free:
            optional = "?" if form.bare and not shape.constrained else ""
            choices.append(f"{self._word(form.marker)}{optional} calls")
        self._rules["answer"] = " | ".join(choices)
        self._rules["start"] = f"{self._thought(is_free)} answer"
        return "".join(f"{name}: {rule}\n" for name, rule in self._rules.items())

    def _thought(self, is_free: bool) -> str:
        if self._shape.thinking == "never":
            return ""
        opening, closing = self._shape.tags
        rest = f"({self._through('THOUGHT', closing)})" + ("" if is_free else r" /\n{1,2}/?")
        if self._shape.thinking != "maybe":
            return rest
        gap = "GAP? " if is_free else ""
        self._rules["OPENING"] = gap + _literal(opening)
        token = f" | {gap}<[{self._controls[opening]}]>" if opening in self._controls else ""
        return f"((OPENING{token}) {rest})?"

    def _prose(self, form: ToolFormat | None) -> list[str]:
        assert form
        rivals = [_literal(self._shape.tags[0])] if self._shape.thinking == "maybe" else []
        if form.bare:
            names = " | ".join(map(_literal, self._shape.names)) or '/[^"]+/'
            rivals.append(self._bare_head(form, f"({names})"))
        unlike = f" & ~(WHITE ({' | '.join(rivals)}) ANY)" if rivals else ""
        through = self._through("PROSE", form.marker, unlike)
        return ["PROSE?", f"({through}) calls"] if self._shape.names else ["PROSE?"]

    def _through(self, name: str, word: str, unlike: str = "") -> str:
        """Any text up to the first such word, and the word. `name` becomes the text that holds none."""
        literal = _literal(word)
        self._rules[name] = f"SOME & ~(ANY {literal} ANY){unlike}"
        self._rules[f"{name}_THROUGH"] = f"(ANY {literal}) & ~(ANY {literal} SOME){unlike}"
        return f"{name}_THROUGH" + (f" | {name}? <[{self._controls[word]}]>" if word in self._controls else "")

    def _call_rules(self, form: ToolFormat, bare: bool) -> list[str]:
        """Defines `calls`, which follow the marker, and returns the ways to call without one."""
        heads, bare_calls = [], []
        for index, (name, arguments) in enumerate(zip(self._shape.names, self._calls.arguments, strict=True)):
            self._rules[f"arguments_{index}"] = arguments
            heads.append(f"{self._spell(form.heads, _literal(name))} GAP? arguments_{index}")
            if bare:
                self._rules[f"BARE_{index}"] = self._bare_head(form, _literal(name))
                bare_calls.append(f"BARE_{index} GAP? arguments_{index} tail")
        self._rules["tail"] = self._next(*form.tails)
        self._rules["call"] = f"GAP? ({' | '.join(heads)}) tail"
        more = f"({self._next(form.joint)} call)*" if form.joint and self._calls.parallel else ""
        self._rules["calls"] = f"{self._next(form.start)} call {more} {self._next(form.end)}"
        return bare_calls

    def _bare_head(self, form: ToolFormat, name: str) -> str:
        """Its white space is as free as the text's beside it. Counting it for every tool would exhaust the lexer."""
        return f"WHITE {self._spell(form.heads, name, lexeme=True)}"

    def _next(self, *spellings: str) -> str:
        return f"GAP? {self._spell(spellings)}" if any(spellings) else ""

    def _spell(self, spellings: tuple[str, ...], name: str = "", lexeme: bool = False) -> str:
        """Any of the spellings. `name` is Lark for NAME. A lexeme can hold no control token."""

        def word(text: str) -> str:
            if text.strip('"') == "ID":
                return f"/{text.replace('ID', ID)}/"
            if text.strip('"') == "NAME":
                return text.replace('"', r' "\"" ').replace("NAME", name)
            return _literal(text) if lexeme else self._word(text)

        gap = " WHITE " if lexeme else " GAP? "
        return "(" + " | ".join(gap.join(map(word, each.split())) for each in spellings) + ")"

    def _word(self, word: str) -> str:
        return f"({_literal(word)} | <[{self._controls[word]}]>)" if word in self._controls else _literal(word)
