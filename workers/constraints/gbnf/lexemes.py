"""Chooses which parts of a grammar llguidance's lexer may match whole.

A mask is cheap within a lexeme, and slow where the parser must run after each character. But the lexer is greedy: while
any lexeme can take the next byte, the lexer ends no lexeme, and it never backs up. So it rejects a valid text exactly
when a lexeme has just matched, and the next byte could both begin the following lexeme and continue some lexeme. That
is called an overrun here.

At first every regular expression is a lexeme. The lexemes that can overrun are split into their parts, until no lexeme
can. A single character never can.
"""

from collections import defaultdict

from treadle.workers.constraints.gbnf.automaton import Automaton, BudgetSpentError, Lexemes, Place, Step, WorkBudget
from treadle.workers.constraints.gbnf.expressions import ROOT_RULE, Expression, Sequence
from treadle.workers.constraints.gbnf.regular import Grammar

MAX_WORK_UNITS = 1_000_000  # about a second


def choose_lexemes(grammar: Grammar) -> Lexemes:
    """A division of the grammar into lexemes with no overrun. If the budget runs out, each character is a lexeme."""
    lexemes = Lexemes(set(grammar.regular))
    if grammar.rules[ROOT_RULE] in lexemes.whole:
        return lexemes  # The whole grammar is one lexeme, and nothing follows it.
    budget = WorkBudget(MAX_WORK_UNITS)
    try:
        while overruns := _find_overruns(Automaton(grammar, lexemes, budget), budget):
            for overrun in sorted(overruns, key=lambda place: place.part_index):
                _split(lexemes, overrun.lexeme, overrun.part_index)
    except BudgetSpentError:
        return Lexemes(set())
    return lexemes


def _split(lexemes: Lexemes, lexeme: Expression, part_index: int) -> None:
    """Split a lexeme, unless that has been done. The parts before its overrun stay together.

    So from a quoted string with space after it, only the space is split off, and the string still ends where a quoted
    keyword does.
    """
    if lexeme not in lexemes.whole:
        return
    lexemes.whole.remove(lexeme)
    if isinstance(lexeme, Sequence) and part_index > 1:
        head = Sequence(lexeme.parts[:part_index])
        lexemes.whole.add(head)
        lexemes.pieces[lexeme] = (head, *lexeme.parts[part_index:])


def _find_overruns(automaton: Automaton, budget: WorkBudget) -> set[Place]:
    """The places where a lexeme can run past another's end or its own, found by following every text."""
    overruns: set[Place] = set()
    pending = [frozenset([automaton.START])]
    seen = set(pending)
    while pending:
        continuing, beginning = automaton.next_steps(pending.pop())
        beginning_symbols = 0
        for step in beginning:
            beginning_symbols |= step.symbols
        overruns.update(step.place for step in continuing if step.place and step.symbols & beginning_symbols)

        for states in _successors(continuing + beginning, budget):
            if states not in seen:
                seen.add(states)
                pending.append(states)
    return overruns


def _successors(steps: list[Step], budget: WorkBudget) -> list[frozenset[int]]:
    """Each set of states that the steps can lead to on one symbol."""
    targets_by_symbols = defaultdict(list)
    for step in steps:
        targets_by_symbols[step.symbols].append(step.target)

    blocks: dict[int, list[int]] = {}  # disjoint sets of symbols, each with its targets
    for symbols, targets in targets_by_symbols.items():
        budget.spend(1 + len(blocks) // 8)
        unclaimed = symbols
        for block in [block for block in blocks if block & symbols]:
            block_targets = blocks.pop(block)
            budget.spend(1 + (len(block_targets) + len(targets)) // 16)
            blocks[block & symbols] = block_targets + targets
            if block & ~symbols:
                blocks[block & ~symbols] = block_targets
            unclaimed &= ~block
        if unclaimed:
            blocks[unclaimed] = targets
    return [frozenset(targets) for targets in blocks.values()]
