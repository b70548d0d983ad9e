"""Writes the grammar of a chat's answer that holds reasoning or tool calls, in llguidance's Lark.

In Lark, names in capitals are lexemes and the others are rules. `A & ~B` matches what A does and B does not.

The lexer is greedy and never backs up. So where free text may come, anything else that could start there, such as a
tag or a call, is a single lexeme, and the free text is defined as everything that this lexeme does not match.

Such a grammar knows only text. A worker lets each control token that is markup, such as [TOOL_CALLS], match its text.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from treadle.workers.text.chat.answer_parser import AnswerFormat
from treadle.workers.text.chat.tool_calls.formats import ToolFormat
from treadle.workers.text.chat.tool_calls.spelling import GAP_LEXEME, lark_string, spelling_lark

ANSWER_LARK_PREFIX = "// chat answer"  # how such a grammar begins

_COMMON_LEXEMES = {"ANY": "/(?s:.*)/", "SOME": "/(?s:.+)/", "WHITE": r"/[ \t\r\n]*/", "GAP": GAP_LEXEME}


@dataclass(frozen=True, slots=True)
class ToolCallRules:
    """What a request demands of the tool calls in its answer."""

    arguments: tuple[str, ...] = ()  # a Lark expression for each tool that the `AnswerFormat` names
    required: bool = False  # The answer must be calls.
    parallel: bool = True  # It may hold more than one.


def answer_grammar(shape: AnswerFormat, calls: ToolCallRules, content: str) -> str:
    """The Lark for an answer: its reasoning, and then its content or its tool calls.

    `content` is the content's own grammar, if it has one.
    """
    return _AnswerGrammarWriter(shape, calls).write(content)


def _either(expressions: Sequence[str]) -> str:
    return f"({' | '.join(expressions)})"


class _AnswerGrammarWriter:
    """Collects one grammar's rules. Its methods return Lark expressions, and define the rules that those name."""

    def __init__(self, answer_format: AnswerFormat, calls: ToolCallRules) -> None:
        self._answer_format = answer_format
        self._calls = calls
        self._tool_format = answer_format.call_format
        self._rules = dict(_COMMON_LEXEMES)

    def write(self, content_grammar: str) -> str:
        allows_free_text = not content_grammar and not self._calls.required
        headers = self._answer_format.content_headers
        content_header = _either([lark_string(header) for header in headers]) if headers else ""
        alternatives = []
        if self._tool_format:
            self._define_calls(self._tool_format)
            alternatives += self._opening_calls(self._tool_format, is_beside_text=allows_free_text and not headers)
        if allows_free_text:
            alternatives.append(f"{content_header} {self._free_text()}")
        elif not self._calls.required:
            self._rules["content"] = f"%lark {{\n{content_grammar}\n}}"
            alternatives.append(f"{content_header} content")
        self._rules["answer"] = " | ".join(alternatives)
        self._rules["start"] = self._after_reasoning(allows_free_text)
        return ANSWER_LARK_PREFIX + "\n" + "".join(f"{name}: {rule}\n" for name, rule in self._rules.items())

    def _after_reasoning(self, allows_free_text: bool) -> str:
        """The reasoning, with those of its tags that the prompt does not hold, and then the answer proper."""
        if self._answer_format.reasoning_start == "never":
            return "answer"
        opening_tag, _ = self._answer_format.reasoning_tags
        closed, *interrupted = self._text_through("REASONING", self._answer_format.reasoning_endings)
        line_ends = "" if allows_free_text or self._answer_format.content_headers else r"/\n{1,2}/?"
        body = _either([f"{closed} {line_ends} answer", *(f"{lexeme} calls" for lexeme in interrupted)])
        if self._answer_format.reasoning_start != "maybe":
            return body
        self._rules["OPENING"] = ("GAP? " if allows_free_text else "") + lark_string(opening_tag)
        return f"OPENING {body} | answer"

    def _free_text(self) -> str:
        """Free text, alone or followed by calls."""
        tool_format = self._answer_format.tool_format
        assert tool_format
        competitors = []  # what an answer can begin with that is not free text
        if not self._answer_format.content_headers:
            if self._answer_format.reasoning_start == "maybe":
                opening_tag, _ = self._answer_format.reasoning_tags
                competitors.append(lark_string(opening_tag))
            if tool_format.is_marker_optional:
                names = [lark_string(name) for name in self._answer_format.tool_names] or ['/[^"]+/']
                competitors.append(_bare_call_head(tool_format, _either(names)))
        exclusion = f" & ~(WHITE {_either(competitors)} ANY)" if competitors else ""
        markers = list(filter(None, (tool_format.marker, tool_format.bare_marker)))
        through_marker, *through_bare_marker = self._text_through("PROSE", markers, exclusion)
        alternatives = ["PROSE?"]
        if self._answer_format.content_headers:  # The marker only ends a message, and the next may be content too.
            alternatives.append(f"{through_marker} answer")
        elif self._tool_format:
            alternatives.append(f"{through_marker} calls")
            alternatives += [f"{lexeme} calls_after_bare_marker" for lexeme in through_bare_marker]
        return _either(alternatives)

    def _text_through(self, lexeme: str, words: Sequence[str], exclusion: str = "") -> list[str]:
        """For each word, a lexeme for any text up to it, if it is the first of the words to come.

        It also defines `lexeme` as text that holds none of them.
        """
        any_word = _either([lark_string(word) for word in words])
        self._rules[lexeme] = f"SOME & ~(ANY {any_word} ANY){exclusion}"
        names = [f"{lexeme}_THROUGH_{index}" for index in range(len(words))]
        for name, word in zip(names, words, strict=True):
            self._rules[name] = f"(ANY {lark_string(word)}) & ~(ANY {any_word} SOME){exclusion}"
        return names

    def _opening_calls(self, tool_format: ToolFormat, is_beside_text: bool) -> list[str]:
        """The alternatives for calls that open the answer. Beside free text, those with a marker are that text's."""
        if is_beside_text:
            if not tool_format.is_marker_optional:
                return []
            for index, name in enumerate(self._answer_format.tool_names):
                self._rules[f"BARE_{index}"] = _bare_call_head(tool_format, lark_string(name))
            return [f"BARE_{index} GAP? arguments_{index} tail" for index in range(len(self._calls.arguments))]
        if self._answer_format.content_headers:  # They tell the content from a call.
            return ["calls"]
        is_optional = tool_format.is_marker_optional and not self._answer_format.has_content_grammar
        return [f"{lark_string(tool_format.marker)}{'?' if is_optional else ''} calls"]

    def _define_calls(self, tool_format: ToolFormat) -> None:
        """Define `calls`, which follow the marker."""
        for index, arguments in enumerate(self._calls.arguments):
            self._rules[f"arguments_{index}"] = arguments
        # What comes before a name is written once, since the parser can follow only so many alternatives at a time.
        endings_by_start = defaultdict(list)
        for prefix in tool_format.call_prefixes:
            start, _, ending = prefix.partition("NAME")
            endings_by_start[start].append(ending)
        heads = []
        named_rules = []
        for number, (start, endings) in enumerate(endings_by_start.items()):
            after_name = f"after_name_{number}"
            self._rules[after_name] = f"{_any_spelling(endings)} GAP?"
            names = enumerate(self._answer_format.tool_names)
            named = [f"{lark_string(name)} {after_name} arguments_{index}" for index, name in names]
            named_rules.append(f"named_{number}")
            self._rules[named_rules[-1]] = " | ".join(named)
            heads.append(f"{_any_spelling([start])} {named_rules[-1]}")

        self._rules["tail"] = _after_gap(*tool_format.call_suffixes) or '""'
        self._rules["call"] = f"{_either(heads)} tail"
        ending = _after_gap(tool_format.list_end)
        if tool_format.separator is not None and self._calls.parallel:
            ending = f"({_after_gap(tool_format.separator)} GAP? call)* {ending}"
        self._rules["calls"] = f"{_after_gap(tool_format.list_start)} GAP? call {ending}"
        if tool_format.bare_marker:
            (after_bare_marker,) = named_rules  # Such a format has one prefix, which begins with that marker.
            self._rules["calls_after_bare_marker"] = f"{after_bare_marker} tail {ending}"


def _bare_call_head(tool_format: ToolFormat, tool_name: str) -> str:
    """What precedes the arguments of a call that has no marker, as one lexeme.

    Its white space is unbounded, like that of the free text beside it. A bound on it for every tool would exhaust the
    lexer.
    """
    return "WHITE " + _either([spelling_lark(prefix, "WHITE", tool_name) for prefix in tool_format.call_prefixes])


def _after_gap(*spellings: str) -> str:
    """Optional white space and any of the spellings. If one of them is empty, all of that may be left out."""
    written = [spelling for spelling in spellings if spelling]
    if not written:
        return ""
    return f"(GAP? {_any_spelling(written)}){'?' if '' in spellings else ''}"


def _any_spelling(spellings: Sequence[str]) -> str:
    return _either([spelling_lark(spelling, "GAP?") for spelling in spellings]) if any(spellings) else ""
