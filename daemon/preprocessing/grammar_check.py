"""The check that a grammar, schema or regular expression from a flag compiles."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.daemon.fields.constraints import AnswerConstraint


def check_grammar(constraint: "AnswerConstraint") -> None:
    """Raises `FieldError` if the constraint does not compile, so that the operator hears of it before any user does."""
    from treadle.daemon.preprocessing.grammars import GrammarCompiler

    GrammarCompiler().compile(constraint)
