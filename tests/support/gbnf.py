"""Random GBNF grammars, and a plain matcher that says what they mean.

A grammar is a dictionary of trees, made of tuples. The matcher reads the trees and never their GBNF, so it shares
nothing with the code under test. In a text, a character stands for itself and a token reference for a marker.
"""

import random
from typing import Any

Tree = tuple[Any, ...]
Trees = dict[str, Tree]

LETTERS = "ab-\néè"  # The last two begin with the same byte.
MARKERS = {"①": 0, "②": 1}  # the id of the token that each stands for

_REPEATS = {
    "*": (0, None),
    "+": (1, None),
    "?": (0, 1),
    "{2}": (2, 2),
    "{1,3}": (1, 3),
    "{2,}": (2, None),
    "{0}": (0, 0),
}


def random_grammar(rng: random.Random) -> Trees:
    names = ["root", "Root", "a-1"][: rng.randint(1, 3)]
    markers = list(MARKERS) if rng.random() < 0.3 else []

    def tree(depth: int) -> Tree:
        kinds = ["text", "text", "class", "class", "rule"] + ["token"] * bool(markers)
        match rng.choice(kinds + ["row", "either", "repeat"] * 2 * depth):
            case "text":
                return ("text", "".join(rng.choices(LETTERS, k=rng.choice([0, 1, 1, 2, 3]))))
            case "class":
                return ("class", rng.sample(LETTERS, rng.randint(1, 3)), rng.random() < 0.3)
            case "rule":
                return ("rule", rng.choice(names))
            case "token":
                return ("token", rng.choice(markers))
            case "repeat":
                return ("repeat", tree(depth - 1), rng.choice([*_REPEATS, "*", "+", "*", "+"]))
            case kind:
                return (kind, [tree(depth - 1) for _ in range(rng.randint(2, 3))])

    return {name: tree(rng.randint(2, 3)) for name in names}


def write_gbnf(grammar: Trees, rng: random.Random) -> str:
    """The grammar's text, with escapes, line breaks and comments chosen at random."""

    def spell(letter: str) -> str:
        plain = {"-": r"\-", "\n": r"\n"}.get(letter, letter)
        return rng.choice([plain, plain, rf"\x{ord(letter):02x}", rf"\u{ord(letter):04X}", rf"\U{ord(letter):08x}"])

    def write(tree: Tree) -> str:
        match tree:
            case ("text", text):
                return f'"{"".join(map(spell, text))}"'
            case ("class", letters, is_negated):
                return f"[{'^' * is_negated}{''.join(map(spell, letters))}]"
            case ("token", marker):
                return f"<[{MARKERS[marker]}]>"
            case ("repeat", part, operator):
                return write(part) + operator
            case ("row" | "either" as kind, parts):
                gap = rng.choice([" ", "\r\n\t", ' # "(\n'])
                return f"({(gap if kind == 'row' else f'{gap}|{gap}').join(map(write, parts))})"
        return str(tree[1])

    return "".join(f"{name} ::= {write(tree)}\n" for name, tree in grammar.items())


def random_text(grammar: Trees, rng: random.Random) -> str:
    """A short text that the grammar probably matches. It is cut off where the grammar goes deep."""

    def derive(tree: Tree, depth: int) -> str:
        match tree:
            case ("class", letters, is_negated):
                return rng.choice([letter for letter in LETTERS if (letter in letters) != is_negated])
            case ("rule", name):
                return derive(grammar[name], depth - 1) if depth else ""
            case ("repeat", part, operator):
                least, most = _REPEATS[operator]
                times = rng.randint(least, least + 2 if most is None else most)
                return "".join(derive(part, depth) for _ in range(times))
            case ("row", parts):
                return "".join(derive(part, depth) for part in parts)
            case ("either", parts):
                return derive(rng.choice(parts), depth)
        return str(tree[1])

    return derive(grammar["root"], 2)[:10]


def matches(grammar: Trees, text: str) -> bool:
    """Whether the grammar matches the text. The spans that each rule is known to match grow until none is new."""
    known: dict[tuple[str, int], set[int]] = {("root", 0): set()}

    def ends(tree: Tree, starts: set[int]) -> set[int]:
        match tree:
            case ("text" | "token", word):
                return {start + len(word) for start in starts if text.startswith(word, start)}
            case ("class", letters, is_negated):
                allowed = [letter for letter in LETTERS if (letter in letters) != is_negated]
                return {start + 1 for start in starts if text[start : start + 1] in allowed}
            case ("rule", name):
                return {end for start in starts for end in known.setdefault((name, start), set())}
            case ("either", parts):
                return {end for part in parts for end in ends(part, starts)}
            case ("row", parts):
                for part in parts:
                    starts = ends(part, starts)
                return starts
        _, part, operator = tree
        least, most = _REPEATS[operator]
        for _ in range(least):
            starts = ends(part, starts)
        reached = set(starts)
        for _ in range(len(text) if most is None else most - least):
            starts = ends(part, starts) - reached if starts else starts
            reached |= starts
        return reached

    while True:
        before = dict(known)
        for name, start in before:
            known[name, start] = ends(grammar[name], {start})
        if known == before:
            return len(text) in known["root", 0]
