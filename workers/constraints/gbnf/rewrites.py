"""Rewrites a grammar into one that matches the same texts, and has larger regular parts to make lexemes of."""

from collections import defaultdict
from itertools import groupby
from os.path import commonprefix

from treadle.workers.constraints.gbnf.expressions import (
    ROOT_RULE,
    CharacterClass,
    Choice,
    Expression,
    Literal,
    Repeat,
    RuleReference,
    Rules,
    Sequence,
    choice_of,
    sequence_of,
    walk,
)
from treadle.workers.constraints.gbnf.regular import Grammar, find_regular

_MAX_UNFACTORED_WORDS = 32
_MAX_FACTORING_DEPTH = 8
_MAX_ALIASES = 8  # rules in a row whose whole body is a reference, which may go round in a circle


def rewrite(parsed: Rules) -> Grammar:
    """The grammar of these rules after every rewrite."""
    grammar = find_regular({name: _without_tail_recursion(name, body) for name, body in parsed.items()})
    if grammar.rules[ROOT_RULE] in grammar.regular:
        return grammar
    return find_regular(_Regrouper(grammar).rules())


def _without_tail_recursion(name: str, body: Expression) -> Expression:
    """Rewrite `rule ::= a rule | b` as `a* b`. That may be regular, and it costs the same however long the text."""
    before_call, without_call = _split_at_tail_call(name, body)
    if not before_call or not without_call:
        return body
    return Sequence((Repeat(choice_of(before_call), 0, None), choice_of(without_call)))


def _split_at_tail_call(name: str, expression: Expression) -> tuple[list[Expression], list[Expression]]:
    """The alternatives of an expression that end in the named rule, less that ending, and then all its others."""
    before_call: list[Expression] = []
    without_call: list[Expression] = []
    match expression:
        case RuleReference() if expression.name == name:
            before_call = [Literal("")]
        case Repeat(RuleReference() | Sequence() | Choice() as part, 0, 1):
            before_call, without_call = _split_at_tail_call(name, part)
            without_call.append(Literal(""))
        case Choice(parts):
            for alternative in parts:
                before, without = _split_at_tail_call(name, alternative)
                before_call += before
                without_call += without
        case Sequence(parts):
            before, without = _split_at_tail_call(name, parts[-1])
            head = sequence_of(list(parts[:-1]))
            before_call = [sequence_of([head, choice_of(before)])] if before else []
            without_call = [sequence_of([head, choice_of(without)])] if without else []
    return (before_call, without_call) if before_call else ([], [expression])


class _Regrouper:
    """Rewrites one grammar so that neighbouring regular parts form one expression, which can become one lexeme."""

    def __init__(self, grammar: Grammar) -> None:
        self._grammar = grammar
        self._pending = list(grammar.rules.items())
        self._regrouped: dict[Expression, Expression] = {}
        self._separated: dict[Choice, tuple[list[Expression], RuleReference]] = {}

    def rules(self) -> Rules:
        rules = {}
        while self._pending:
            name, body = self._pending.pop()
            for node in walk(body):
                if node not in self._regrouped:
                    self._regrouped[node] = self._regroup(node)
            rules[name] = self._regrouped[body]
        return rules

    def _regroup(self, expression: Expression) -> Expression:
        """The new form of an expression. Its parts have already been regrouped."""
        is_regular = expression in self._grammar.regular
        match expression:
            case Sequence(parts):
                gathered_parts: list[Expression] = []
                for are_regular, group in groupby(parts, key=self._grammar.regular.__contains__):
                    neighbours = [self._regrouped[part] for part in group]
                    gathered_parts += [sequence_of(neighbours)] if are_regular else neighbours
                return sequence_of(gathered_parts)
            case Choice(parts):
                regular = [self._regrouped[part] for part in parts if part in self._grammar.regular]
                others = [self._regrouped[part] for part in parts if part not in self._grammar.regular]
                return choice_of([_factored_choice(regular), *others] if regular else others)
            case Repeat(part, minimum, maximum):
                is_loop = minimum <= 1 and maximum is None
                gathered = self._gather_runs(expression) if is_loop and not is_regular else None
                return gathered or Repeat(self._regrouped[part], minimum, maximum)
        return expression

    def _gather_runs(self, loop: Repeat) -> Expression | None:
        """Rewrite `(letter+ | other)*` as `letter* (other letter*)*`, in which no run of letters follows another."""
        choice = self._resolve(loop.part)
        if not isinstance(choice, Choice) or not any(map(self._run_unit, choice.parts)):
            return None
        if choice not in self._separated:
            self._separated[choice] = self._separate_runs(choice)
        units, other = self._separated[choice]
        unit = choice_of(units)
        other_and_run = Sequence((other, Repeat(unit, 0, None)))
        more = Repeat(other_and_run, 0, None)
        runs = [self._resolve(part) for part in choice.parts if self._run_unit(part)]
        if loop.minimum == 0 or any(isinstance(run, Repeat) and run.minimum == 0 for run in runs):
            return Sequence((Repeat(unit, 0, None), more))
        return Sequence((Choice((Repeat(unit, 1, None), other_and_run)), more))

    def _separate_runs(self, choice: Choice) -> tuple[list[Expression], RuleReference]:
        """The `_run_unit` of each alternative that has one, and a reference to a new rule for the others."""
        units = [unit for unit in map(self._run_unit, choice.parts) if unit]
        others = choice_of([part for part in choice.parts if not self._run_unit(part)])
        name = f"others {len(self._separated)}"  # No name in GBNF holds a space.
        self._pending.append((name, others))
        first_lines = (node.line for node in walk(others) if isinstance(node, RuleReference))
        return units, RuleReference(name, next(first_lines, 1))

    def _run_unit(self, expression: Expression) -> Expression | None:
        """What an expression repeats, if it is a regular loop. A class counts as a run of one."""
        match self._resolve(expression):
            case CharacterClass() as unit:
                return unit
            case Repeat(part, 0 | 1, None) if part in self._grammar.regular:
                return part
        return None

    def _resolve(self, expression: Expression) -> Expression:
        """The expression, or the body of the rule that it refers to."""
        for _ in range(_MAX_ALIASES):
            if not isinstance(expression, RuleReference):
                break
            expression = self._grammar.rules[expression.name]
        return expression


def _factored_choice(alternatives: list[Expression], depth: int = 0) -> Expression:
    """A choice in which a long list of words is a tree of their prefixes, so the parser holds few at a time."""
    words = [part.text for part in alternatives if isinstance(part, Literal) and part.text]
    if len(words) <= _MAX_UNFACTORED_WORDS or depth == _MAX_FACTORING_DEPTH:
        return choice_of(alternatives)
    words_by_initial = defaultdict(list)
    for word in words:
        words_by_initial[word[0]].append(word)

    factored = [part for part in alternatives if not isinstance(part, Literal) or not part.text]
    for group in words_by_initial.values():
        prefix = commonprefix(group)  # noqa: RUF071 (these are not paths)
        endings = _factored_choice([Literal(word.removeprefix(prefix)) for word in group], depth + 1)
        factored.append(sequence_of([Literal(prefix), endings]))
    return choice_of(factored)
