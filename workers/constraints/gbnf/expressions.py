"""The tree of a GBNF rule's body. Nodes compare by identity, so that each stands for one place in the grammar."""

from collections.abc import Iterator
from dataclasses import dataclass

ROOT_RULE = "root"


class GbnfError(ValueError):
    """A fault in a grammar. The message begins with its line, if it has one."""


@dataclass(frozen=True, slots=True, eq=False)
class Literal:
    """A fixed text, which may be empty."""

    text: str


@dataclass(frozen=True, slots=True, eq=False)
class CharacterClass:
    """One character from some ranges of code points. These are inclusive, sorted, disjoint and free of surrogates."""

    ranges: tuple[tuple[int, int], ...]


@dataclass(frozen=True, slots=True, eq=False)
class TokenReference:
    """One token, given by its id or by its text. Negated, it is any other token."""

    token: int | str
    is_negated: bool
    line: int


@dataclass(frozen=True, slots=True, eq=False)
class RuleReference:
    """Whatever the named rule matches."""

    name: str
    line: int


@dataclass(frozen=True, slots=True, eq=False)
class Sequence:
    """Two or more parts, one after the other."""

    parts: tuple["Expression", ...]


@dataclass(frozen=True, slots=True, eq=False)
class Choice:
    """Any one of two or more parts."""

    parts: tuple["Expression", ...]


@dataclass(frozen=True, slots=True, eq=False)
class Repeat:
    """A part, from `minimum` to `maximum` times. A maximum of None is no bound."""

    part: "Expression"
    minimum: int
    maximum: int | None


Expression = Literal | CharacterClass | TokenReference | RuleReference | Sequence | Choice | Repeat
Rules = dict[str, Expression]  # each rule's body, by the rule's name


def sequence_of(parts: list[Expression]) -> Expression:
    """The simplest expression for any number of parts in a row."""
    parts = [part for part in parts if not isinstance(part, Literal) or part.text]
    if not parts:
        return Literal("")
    return parts[0] if len(parts) == 1 else Sequence(tuple(parts))


def choice_of(parts: list[Expression]) -> Expression:
    """The simplest expression for one or more alternatives."""
    return parts[0] if len(parts) == 1 else Choice(tuple(parts))


def parts_of(expression: Expression) -> tuple[Expression, ...]:
    """The expressions directly within this one."""
    if isinstance(expression, Sequence | Choice):
        return expression.parts
    return (expression.part,) if isinstance(expression, Repeat) else ()


def walk(expression: Expression) -> Iterator[Expression]:
    """The expression and all within it, each once and after its own parts. References to rules are not followed."""
    seen = {expression}
    path = [(expression, iter(parts_of(expression)))]
    while path:
        part = next(path[-1][1], None)
        if part is None:
            yield path.pop()[0]
        elif part not in seen:
            seen.add(part)
            path.append((part, iter(parts_of(part))))
