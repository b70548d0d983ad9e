"""Writes the grammar of a chat's answer that holds reasoning or tool calls, in llguidance's Lark.

In Lark, names in capitals are lexemes and the others are rules. `A & ~B` matches what A does and B does not, and
`<[7]>` is the token with id 7.

The lexer is greedy and never backs up. So where free text may come, anything else that could start there, such as a
tag or a call, is a single lexeme, and the free text is defined as everything that this lexeme does not match.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from treadle.workers.text.chat.answer_parser import AnswerFormat
from treadle.workers.text.chat.tool_formats import CALL_ID_PATTERN, ToolFormat

_COMMON_LEXEMES = {
    "ANY": "/(?s:.*)/",
    "SOME": "/(?s:.+)/",
    "WHITE": r"/[ \t\r\n]*/",
    "GAP": r"/[ \t\r\n]{1,12}/",  # bounded, or a small model fills its answer with it
}


@dataclass(frozen=True, slots=True)
class ToolCallRules:
    """What a request demands of the tool calls in its answer."""

    arguments: tuple[str, ...] = ()  # a Lark expression for each tool that the `AnswerFormat` names
    required: bool = False  # The answer must be calls.
    parallel: bool = True  # It may hold more than one.


def answer_grammar(shape: AnswerFormat, calls: ToolCallRules, content: str, controls: Mapping[str, int]) -> str:
    """The Lark for an answer: its reasoning, and then its content or its tool calls.

    `content` is the content's own grammar, if it has one. `controls` has the id of each word that is a control token.
    """
    return _AnswerGrammarWriter(shape, calls, controls).write(content)


def _literal(word: str) -> str:
    """A Lark string that matches the word."""
    return json.dumps(word, ensure_ascii=False)


class _AnswerGrammarWriter:
    """Collects one grammar's rules. Its methods return Lark expressions, and define the rules that those name."""

    def __init__(self, answer_format: AnswerFormat, calls: ToolCallRules, controls: Mapping[str, int]) -> None:
        self._answer_format = answer_format
        self._calls = calls
        self._controls = controls
        self._rules = dict(_COMMON_LEXEMES)

    def write(self, content_grammar: str) -> str:
        tool_format = self._answer_format.tool_format
        has_tools = bool(self._answer_format.tool_names)
        allows_free_text = not content_grammar and not self._calls.required
        alternatives = []
        if tool_format and has_tools:
            alternatives += self._define_calls(
                tool_format, allows_bare=tool_format.is_marker_optional and allows_free_text
            )
        if allows_free_text:
            assert tool_format
            alternatives += self._free_text(tool_format)
        elif not self._calls.required:
            self._rules["content"] = f"%lark {{\n{content_grammar}\n}}"
            alternatives.append("content")
        if tool_format and has_tools and not allows_free_text:
            marker = self._text_or_token(tool_format.marker)
            if tool_format.is_marker_optional and not self._answer_format.has_content_grammar:
                marker += "?"
            alternatives.append(f"{marker} calls")
        self._rules["answer"] = " | ".join(alternatives)
        self._rules["start"] = f"{self._reasoning(allows_free_text)} answer"
        return "".join(f"{name}: {rule}\n" for name, rule in self._rules.items())

    def _reasoning(self, allows_free_text: bool) -> str:
        """The reasoning that comes before the answer proper, with those of its tags that the prompt does not hold."""
        if self._answer_format.reasoning_start == "never":
            return ""
        opening_tag, closing_tag = self._answer_format.reasoning_tags
        body = f"({self._text_through('REASONING', closing_tag)})"
        if not allows_free_text:
            body += r" /\n{1,2}/?"
        if self._answer_format.reasoning_start != "maybe":
            return body
        gap = "GAP? " if allows_free_text else ""
        self._rules["OPENING"] = gap + _literal(opening_tag)
        opening = "OPENING"
        if opening_tag in self._controls:
            opening += f" | {gap}<[{self._controls[opening_tag]}]>"
        return f"(({opening}) {body})?"

    def _free_text(self, tool_format: ToolFormat) -> list[str]:
        """The alternatives that begin with free text: that alone, and that followed by calls."""
        competitors = []  # what an answer can begin with that is not free text
        if self._answer_format.reasoning_start == "maybe":
            opening_tag, _ = self._answer_format.reasoning_tags
            competitors.append(_literal(opening_tag))
        if tool_format.is_marker_optional:
            names = " | ".join(map(_literal, self._answer_format.tool_names)) or '/[^"]+/'
            competitors.append(self._bare_call_head(tool_format, f"({names})"))
        exclusion = f" & ~(WHITE ({' | '.join(competitors)}) ANY)" if competitors else ""
        through_marker = self._text_through("PROSE", tool_format.marker, exclusion)
        if self._answer_format.tool_names:
            return ["PROSE?", f"({through_marker}) calls"]
        return ["PROSE?"]

    def _text_through(self, lexeme: str, word: str, exclusion: str = "") -> str:
        """Any text up to the first `word`, and that word. It defines `lexeme` as text that does not hold the word."""
        literal = _literal(word)
        self._rules[lexeme] = f"SOME & ~(ANY {literal} ANY){exclusion}"
        self._rules[f"{lexeme}_THROUGH"] = f"(ANY {literal}) & ~(ANY {literal} SOME){exclusion}"
        if word in self._controls:
            return f"{lexeme}_THROUGH | {lexeme}? <[{self._controls[word]}]>"
        return f"{lexeme}_THROUGH"

    def _define_calls(self, tool_format: ToolFormat, allows_bare: bool) -> list[str]:
        """Define `calls`, which follow the marker. Return the alternatives that are a bare call, with no marker."""
        heads = []
        bare_calls = []
        for index, (name, arguments) in enumerate(
            zip(self._answer_format.tool_names, self._calls.arguments, strict=True)
        ):
            self._rules[f"arguments_{index}"] = arguments
            heads.append(f"{self._any_spelling(tool_format.call_prefixes, _literal(name))} GAP? arguments_{index}")
            if allows_bare:
                self._rules[f"BARE_{index}"] = self._bare_call_head(tool_format, _literal(name))
                bare_calls.append(f"BARE_{index} GAP? arguments_{index} tail")
        self._rules["tail"] = self._after_gap(*tool_format.call_suffixes)
        self._rules["call"] = f"GAP? ({' | '.join(heads)}) tail"
        more_calls = ""
        if tool_format.separator and self._calls.parallel:
            more_calls = f"({self._after_gap(tool_format.separator)} call)*"
        start = self._after_gap(tool_format.list_start)
        end = self._after_gap(tool_format.list_end)
        self._rules["calls"] = f"{start} call {more_calls} {end}"
        return bare_calls

    def _bare_call_head(self, tool_format: ToolFormat, tool_name: str) -> str:
        """What precedes a bare call's arguments, as one lexeme.

        Its white space is unbounded, like that of the free text beside it. A bound on it for every tool would exhaust
        the lexer.
        """
        return f"WHITE {self._any_spelling(tool_format.call_prefixes, tool_name, in_lexeme=True)}"

    def _after_gap(self, *spellings: str) -> str:
        """Optional white space and any of the spellings, or nothing if they are all empty."""
        return f"GAP? {self._any_spelling(spellings)}" if any(spellings) else ""

    def _any_spelling(self, spellings: tuple[str, ...], tool_name: str = "", in_lexeme: bool = False) -> str:
        """Any of a `ToolFormat`'s spellings. `tool_name` is the Lark for NAME. A lexeme can hold no control token."""

        def word_expression(word: str) -> str:
            if word.strip('"') == "ID":
                return f"/{word.replace('ID', CALL_ID_PATTERN)}/"
            if word.strip('"') == "NAME":
                return word.replace('"', r' "\"" ').replace("NAME", tool_name)
            return _literal(word) if in_lexeme else self._text_or_token(word)

        gap = " WHITE " if in_lexeme else " GAP? "
        alternatives = (gap.join(map(word_expression, spelling.split())) for spelling in spellings)
        return f"({' | '.join(alternatives)})"

    def _text_or_token(self, word: str) -> str:
        """The word as text, or as its control token if it has one."""
        if word in self._controls:
            return f"({_literal(word)} | <[{self._controls[word]}]>)"
        return _literal(word)
