"""A finite automaton that accepts every text of a grammar and some others, and marks where its lexemes end.

It is looser than the grammar in three ways. A character is known only by the first byte of its UTF-8, which is what
llguidance's lexer decides on. A counted repeat is a loop. And a rule that is not regular may return to any
of its callers.
"""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from treadle.workers.constraints.gbnf.expressions import (
    ROOT_RULE,
    CharacterClass,
    Choice,
    Expression,
    Literal,
    Repeat,
    RuleReference,
    Sequence,
    TokenReference,
)
from treadle.workers.constraints.gbnf.regular import Grammar

_ANY_TOKEN = 1 << 256  # the symbol of a token reference, beside those of the 256 bytes


class BudgetSpentError(Exception):
    """The analysis of a grammar has taken all the work that it may."""


class WorkBudget:
    """Counts units of work rather than time, so that a grammar always has the same translation."""

    def __init__(self, units: int) -> None:
        self._units_left = units

    def spend(self, units: int) -> None:
        self._units_left -= units
        if self._units_left < 0:
            raise BudgetSpentError


@dataclass(frozen=True, slots=True)
class Lexemes:
    """A division of a grammar into lexemes. Outside them all, each character is a lexeme of its own."""

    whole: set[Expression]  # the expressions that are each one lexeme, except where they lie within another lexeme
    pieces: dict[Sequence, tuple[Expression, ...]] = field(default_factory=dict)  # what a split sequence became

    def parts_of(self, sequence: Sequence, in_lexeme: bool) -> tuple[Expression, ...]:
        return sequence.parts if in_lexeme else self.pieces.get(sequence, sequence.parts)


class Place(NamedTuple):
    """A place within a lexeme."""

    lexeme: Expression
    part_index: int = 0  # if the lexeme is a sequence


class Step(NamedTuple):
    """A move that reads one character or one token."""

    symbols: int  # a bit for each first byte that it can read
    target: int
    place: Place | None  # None if the step is a lexeme by itself


class Automaton:
    """The automaton of a grammar, for one division of it into lexemes."""

    START = 0

    def __init__(self, grammar: Grammar, lexemes: Lexemes, budget: WorkBudget) -> None:
        self._grammar = grammar
        self._lexemes = lexemes
        self._budget = budget
        self._new_states = count(self.START + 1)
        self._empty_moves: defaultdict[int, list[int]] = defaultdict(list)
        self._steps: defaultdict[int, list[Step]] = defaultdict(list)
        self._boundaries = {self.START}  # the states at which a lexeme has just ended
        self._rule_states: dict[str, tuple[int, int]] = {}  # the entry and exit of each rule that is not regular
        self._pending: list[tuple[Expression, int, int, Place | None]] = []

        self._call(ROOT_RULE, self.START, next(self._new_states), None)
        while self._pending:
            budget.spend(2)
            self._lay_out(*self._pending.pop())

    def next_steps(self, states: Iterable[int]) -> tuple[list[Step], list[Step]]:
        """The steps from these states that continue a lexeme, and those that begin the next."""
        within = self._reach(states, stop_at=self._boundaries)
        beyond = self._reach(within & self._boundaries, stop_at=())
        self._budget.spend(len(within) + len(beyond))
        return self._steps_from(within - self._boundaries), self._steps_from(beyond)

    def _steps_from(self, states: set[int]) -> list[Step]:
        return [step for state in states for step in self._steps.get(state, ())]

    def _reach(self, states: Iterable[int], stop_at: Container[int]) -> set[int]:
        """The states, and those that empty moves lead to."""
        reached = set(states)
        pending = list(reached)
        while pending:
            state = pending.pop()
            if state in stop_at:
                continue
            for target in self._empty_moves.get(state, ()):
                if target not in reached:
                    reached.add(target)
                    pending.append(target)
        return reached

    def _lay_out(self, expression: Expression, start: int, end: int, place: Place | None) -> None:
        """Add the paths of an expression. No path enters `start` or leaves `end`, so alternatives can share both."""
        if place is None and expression in self._lexemes.whole:
            place = Place(expression)
            end = self._boundary_before(end)
        match expression:
            case Literal(text):
                self._add_path([1 << _first_byte(ord(letter)) for letter in text], start, end, place)
            case CharacterClass(ranges):
                self._add_path([_first_bytes(ranges)], start, end, place)
            case TokenReference():
                self._add_path([_ANY_TOKEN], start, end, None)
            case RuleReference(name):
                self._call(name, start, end, place)
            case Choice(parts):
                self._pending += [(part, start, end, place) for part in parts]
            case Sequence():
                self._lay_out_sequence(expression, start, end, place)
            case Repeat(part, minimum, maximum):
                part_start, part_end = self._states_between(start, end)
                self._pending.append((part, part_start, part_end, place))
                if minimum == 0:
                    self._empty_moves[start].append(end)
                if maximum != 1:
                    self._empty_moves[part_end].append(part_start)

    def _lay_out_sequence(self, sequence: Sequence, start: int, end: int, place: Place | None) -> None:
        parts = self._lexemes.parts_of(sequence, in_lexeme=place is not None)
        joints = [start, *(next(self._new_states) for _ in parts[1:]), end]
        is_lexeme = place is not None and place.lexeme is sequence
        for index, part in enumerate(parts):
            part_place = Place(sequence, index) if is_lexeme else place
            self._pending.append((part, joints[index], joints[index + 1], part_place))

    def _add_path(self, path: list[int], start: int, end: int, place: Place | None) -> None:
        """Add a step for each set of symbols in turn. Outside a lexeme, each step is a lexeme of its own."""
        self._budget.spend(len(path))
        state = start
        for symbols in path:
            target = next(self._new_states)
            self._steps[state].append(Step(symbols, target, place))
            if place is None:
                self._boundaries.add(target)
            state = target
        self._empty_moves[state].append(end)

    def _call(self, name: str, start: int, end: int, place: Place | None) -> None:
        """Add the paths of a rule. A regular one is copied for each caller, and any other is shared."""
        body = self._grammar.rules[name]
        if body in self._grammar.regular:
            self._pending.append((body, start, end, place))
            return
        if name not in self._rule_states:
            self._rule_states[name] = (next(self._new_states), next(self._new_states))
            self._pending.append((body, *self._rule_states[name], None))
        rule_entry, rule_exit = self._rule_states[name]
        self._empty_moves[start].append(rule_entry)
        self._empty_moves[rule_exit].append(end)

    def _states_between(self, start: int, end: int) -> tuple[int, int]:
        """Two new states, of which one follows `start` and the other leads to `end`."""
        after_start, before_end = next(self._new_states), next(self._new_states)
        self._empty_moves[start].append(after_start)
        self._empty_moves[before_end].append(end)
        return after_start, before_end

    def _boundary_before(self, end: int) -> int:
        boundary = next(self._new_states)
        self._boundaries.add(boundary)
        self._empty_moves[boundary].append(end)
        return boundary


def _first_bytes(ranges: tuple[tuple[int, int], ...]) -> int:
    """A bit for each byte that can begin a character in the ranges. UTF-8 keeps the order of code points."""
    symbols = 0
    for first, last in ranges:
        symbols |= (2 << _first_byte(last)) - (1 << _first_byte(first))
    return symbols


def _first_byte(code_point: int) -> int:
    return chr(code_point).encode()[0]
