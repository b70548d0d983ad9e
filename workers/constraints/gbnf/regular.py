"""Finds the regular expressions of a grammar: those that reach no recursion and no token."""

from collections.abc import Iterator
from dataclasses import dataclass

from treadle.workers.constraints.gbnf.expressions import (
    ROOT_RULE,
    Expression,
    RuleReference,
    Rules,
    TokenReference,
    parts_of,
    walk,
)


@dataclass(frozen=True, slots=True)
class Grammar:
    """The rules that the root can reach, and which expressions in them are regular."""

    rules: Rules
    regular: set[Expression]


def find_regular(rules: Rules) -> Grammar:
    """Keep the rules that the root can reach, and find which of their expressions are regular."""
    reachable = {name: rules[name] for name in _callees_first(rules)}
    regular: set[Expression] = set()
    for body in reachable.values():
        for node in walk(body):
            # Round a cycle, some rule is met before its body has been judged. So none on the cycle is regular.
            parts = (rules[node.name],) if isinstance(node, RuleReference) else parts_of(node)
            if not isinstance(node, TokenReference) and regular.issuperset(parts):
                regular.add(node)
    return Grammar(reachable, regular)


def _callees_first(rules: Rules) -> Iterator[str]:
    """The rules that the root reaches, in the order in which a depth-first search leaves them."""

    def callees(name: str) -> Iterator[str]:
        return (node.name for node in walk(rules[name]) if isinstance(node, RuleReference))

    seen = {ROOT_RULE}
    path = [(ROOT_RULE, callees(ROOT_RULE))]
    while path:
        callee = next(path[-1][1], None)
        if callee is None:
            yield path.pop()[0]
        elif callee not in seen:
            seen.add(callee)
            path.append((callee, callees(callee)))
