"""Compiles schemas, grammars and regular expressions to llguidance's form, in a sandbox."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from treadle.daemon.fields.constraints import AnswerConstraint
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.workers.constraints.argument_order import any_order_rule
from treadle.workers.constraints.translator import SCHEMA_KINDS, schema_rule
from treadle.workers.protocol.errors import InputError
from treadle.workers.sandbox.parent import Sandbox

CACHED_GRAMMARS = 64
COMPILE_CPU_SECONDS = 3

# Makes the Lark grammar of a whole answer, from a rule for each tool's arguments.
AnswerGrammarMaker = Callable[[tuple[str, ...]], str]


@dataclass(frozen=True, slots=True)
class ArgumentSchema:
    """The schema of a tool's arguments. Unless it is strict, what cannot be enforced in it may be loosened."""

    schema: Json
    is_strict: bool


class _Compiled(NamedTuple):
    """The result of compiling: a grammar, or an error message for the client. Both are cached."""

    grammar: str = ""
    complaint: str = ""


class GrammarCompiler:
    """Makes each `EngineRequest.grammar`. It caches recent ones, since clients resend theirs with every request."""

    def __init__(self) -> None:
        self._translator = Sandbox("treadle.workers.constraints.translator:translate", "", COMPILE_CPU_SECONDS)
        self._compile = lru_cache(CACHED_GRAMMARS)(self._compile_in_sandbox)
        loosener = Sandbox(
            "treadle.workers.constraints.loose_schemas:enforceable", "the tools' schemas", COMPILE_CPU_SECONDS
        )
        self._loosen = lru_cache(CACHED_GRAMMARS)(loosener.call)

    def compile(self, constraint: AnswerConstraint) -> str:
        """The constraint's grammar, which is empty if it allows anything."""
        if not constraint.source.text:
            return ""
        grammar, complaint = self._compile(constraint.source.kind, constraint.source.text)
        if complaint:
            raise FieldError(constraint.field, complaint)
        return grammar

    def compile_with_tools(self, make_grammar: AnswerGrammarMaker, tools: dict[str, ArgumentSchema]) -> str:
        """The grammar of an answer that may call these tools. If need be, those that are not strict are loosened."""
        compiled = self._compile_tools(make_grammar, tools)
        loose_schemas = {name: tool.schema for name, tool in tools.items() if not tool.is_strict}
        if compiled.complaint and loose_schemas:
            try:
                loose_schemas = json.loads(self._loosen(json.dumps(loose_schemas)))
            except InputError:
                raise FieldError("tools", compiled.complaint) from None
            loosened = {name: replace(tools[name], schema=schema) for name, schema in loose_schemas.items()}
            compiled = self._compile_tools(make_grammar, tools | loosened)
        if compiled.complaint:
            raise FieldError("tools", compiled.complaint)
        return compiled.grammar

    def check_prefix(self, grammar: str, prefix: str) -> None:
        """Refuse a message that is to be continued under a schema's grammar, unless it is the start of a match."""
        try:
            self._translator.call("prefix", [grammar, prefix])
        except InputError as error:
            raise FieldError("messages", f"end in one to be continued, which {error}") from None

    def _compile_tools(self, make_grammar: AnswerGrammarMaker, tools: dict[str, ArgumentSchema]) -> _Compiled:
        in_order = {name: schema_rule(tool.schema, not tool.is_strict, tool.is_strict) for name, tool in tools.items()}
        any_order = {
            name: any_order_rule(tool.schema, tool.is_strict) or in_order[name] for name, tool in tools.items()
        }
        # Prefer rules that take the arguments in any order. Those can fail to compile where the whole schema does not,
        # as when no value matches one argument. The arguments must then come in the schema's order.
        for rules in (any_order, in_order):
            compiled = self._compile("tools", json.dumps([make_grammar(tuple(rules.values())), rules]))
            if not compiled.complaint:
                break
        return compiled

    def _compile_in_sandbox(self, kind: str, text: str) -> _Compiled:
        source = json.loads(text) if kind in (*SCHEMA_KINDS, "tools") else text
        try:
            return _Compiled(grammar=self._translator.call(kind, source))
        except InputError as error:
            return _Compiled(complaint=str(error))
