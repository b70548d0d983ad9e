"""A custom tool's Lark as a pattern, judged by Python's own regular expressions."""

import re

import pytest

from treadle.workers.constraints.input_grammars import InputGrammar
from treadle.workers.constraints.schemas.faults import SchemaError

SUM = """
// A comment
?start: term (("+" | "*") term)* -> sum
term: INT
    | "(" start ")"  # another
%import common (INT, WS_INLINE)
%ignore WS_INLINE
"""


@pytest.mark.parametrize(
    ("lark", "allowed", "refused"),
    [
        (SUM, ["1", " 1 + (2*(3)) "], ["", "1 2", "(1", "1 +"]),
        ('start: "a.b"i ["-" "0".."2"] X{,2} /c\\/+/\nX.2: "x" ~ 2', ["A.Bc/", "a.b-1xxxxc//"], ["axbc/", "a.bxc/"]),
    ],
)
def test_the_pattern_matches_what_the_grammar_does(lark, allowed, refused):
    pattern = re.compile(InputGrammar("lark", lark).pattern())
    assert [text for text in allowed + refused if pattern.fullmatch(text)] == allowed


@pytest.mark.parametrize(
    ("lark", "cause"),
    [
        ("start: other", "does not define 'other'"),
        ('start: ("a"', "not valid at 'the end of a line'"),
        ('start: "a" start', "matches no text"),
        ("%import .secrets.KEY", "not supported"),
        ("start: a0\n" + "".join(f"a{n}: a{n + 1} a{n + 1}\n" for n in range(40)) + 'a40: "x"', "expands to more"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused_with_its_cause(lark, cause):
    with pytest.raises(SchemaError, match=cause):
        InputGrammar("lark", lark).pattern()
