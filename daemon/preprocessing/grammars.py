"""Compiles schemas, grammars and regular expressions to llguidance's form, in a sandbox."""

import copy
import json
import logging
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

from treadle.daemon.fields.constraints import AnswerConstraint
from treadle.daemon.fields.errors import FieldError
from treadle.daemon.fields.json_body import Json
from treadle.daemon.routing.router import UnavailableError
from treadle.workers.constraints.input_grammars import INPUT_ARGUMENT as INPUT_ARGUMENT
from treadle.workers.constraints.input_grammars import InputGrammar as InputGrammar
from treadle.workers.constraints.translator import SCHEMA_KINDS, ArgumentRule, loosened_keywords
from treadle.workers.protocol.errors import InputError
from treadle.workers.sandbox.parent import Sandbox, SandboxLostError

log = logging.getLogger(__name__)

CACHED_GRAMMARS = 64
COMPILE_CPU_SECONDS = 3
_SANDBOX_ATTEMPTS = 2
_JSON_KINDS = (*SCHEMA_KINDS, "arguments")  # the kinds of source that are JSON, and hold schemas


@dataclass(frozen=True, slots=True)
class ArgumentSchema:
    """The schema of a tool's arguments. Unless it is strict, what cannot be enforced in it may be loosened."""

    schema: Json
    is_strict: bool
    input_grammar: InputGrammar | None = None  # what its one string argument must match


class _Compiled(NamedTuple):
    """The result of compiling: a grammar, or an error message for the client. Both are cached."""

    grammar: str = ""
    complaint: str = ""


class GrammarCompiler:
    """Makes each `EngineRequest.grammar`. It caches recent ones, since clients resend theirs with every request."""

    def __init__(self) -> None:
        self._translator = _Translator()
        self._cached_compile = lru_cache(CACHED_GRAMMARS)(self._translator.compile)
        self._cache_scope = ""

    def scoped(self, cache_scope: str) -> Self:
        """A view of this compiler with its own cache entries. A cache hit's speed would reveal another's grammar."""
        scoped = copy.copy(self)
        scoped._cache_scope = cache_scope
        return scoped

    def compile(self, constraint: AnswerConstraint) -> str:
        """The constraint's grammar, which is empty if it allows anything."""
        if not constraint.source.text:
            return ""
        grammar, complaint = self._compile(constraint.source.kind, constraint.source.text)
        if complaint:
            raise FieldError(constraint.field, complaint)
        return grammar

    def compile_arguments(self, tools: dict[str, ArgumentSchema], notation: str | None) -> dict[str, ArgumentRule]:
        """The rule for each tool's arguments, in this notation or else in JSON."""
        schemas = {name: (tool.schema, tool.is_strict, tool.input_grammar) for name, tool in tools.items()}
        rules, complaint = self._compile("arguments", json.dumps([notation, schemas]))
        if complaint:
            raise FieldError("tools", complaint)
        return {name: ArgumentRule(*rule) for name, rule in json.loads(rules).items()}

    def compile_answer(self, lark: str) -> str:
        """The grammar of a whole answer, which holds such rules."""
        grammar, complaint = self._compile("tools", lark)
        if complaint:
            raise FieldError("tools", complaint)
        return grammar

    def check_prefix(self, grammar: str, prefix: str) -> None:
        """Refuse a message that is to be continued under a schema's grammar, unless it is the start of a match."""
        try:
            self._translator.translate("prefix", [grammar, prefix])
        except InputError as error:
            raise FieldError("messages", f"end in one to be continued, which {error}") from None

    def close(self) -> None:
        """End the process that translates grammars, without waiting for the garbage collector."""
        self._translator.sandbox.close()

    def _compile(self, kind: str, text: str) -> _Compiled:
        return self._cached_compile(self._cache_scope, kind, text)


class _Translator:
    """The sandbox in which grammars are translated. Its process ends when this object goes, so it is in no cycle."""

    def __init__(self) -> None:
        self.sandbox = Sandbox("treadle.workers.constraints.translator:translate", "", COMPILE_CPU_SECONDS)

    def compile(self, _cache_scope: str, kind: str, text: str) -> _Compiled:
        try:
            grammar = self.translate(kind, json.loads(text) if kind in _JSON_KINDS else text)
        except InputError as error:
            return _Compiled(complaint=str(error))
        if kind in _JSON_KINDS:
            _log_loosened(
                "\n".join(lark for lark, _ in json.loads(grammar).values()) if kind == "arguments" else grammar
            )
        return _Compiled(grammar)

    def translate(self, kind: str, source: Any) -> str:
        """Call the sandbox. A failure that is not the source's fault is no `InputError`, so it is never cached."""
        for _ in range(_SANDBOX_ATTEMPTS):
            try:
                return self.sandbox.call(kind, source)
            except (SandboxLostError, OSError) as error:
                cause = str(error)
                log.warning("the sandbox for grammars failed: %s", cause)
        raise UnavailableError(f"the sandbox for grammars failed: {cause}")


def _log_loosened(lark: str) -> None:
    """Log the keywords that are not enforced. Their paths are left out, since those hold the user's own words."""
    if keywords := loosened_keywords(lark):
        log.info("a schema was loosened, and these keywords are not enforced in all of it: %s", ", ".join(keywords))
