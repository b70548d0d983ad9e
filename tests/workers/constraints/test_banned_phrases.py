import random

import pytest

from treadle.workers.constraints.banned_phrases import BannedPhraseMatcher

PIECES = [b"a", b"B", b"c", b"Ab", b"bca", b"", b"\xc3", b"\x89", b"\xc3\xa9", b" "]


def folded(tokens):
    return b"".join(PIECES[token] for token in tokens).decode(errors="replace").casefold()


@pytest.mark.parametrize("seed", range(60))
def test_no_phrase_is_released_and_nothing_released_is_rewound(seed):
    rng = random.Random(seed)
    phrases = ["".join(rng.choices("aAbcÉ", k=rng.randint(1, 4))) for _ in range(rng.randint(1, 4))]
    guard, tokens, safe = BannedPhraseMatcher(PIECES, phrases), [], 0
    for _ in range(200):
        tokens.append(rng.randrange(len(PIECES)))
        text = folded(tokens)
        starts = [text.find(phrase.casefold()) for phrase in phrases if phrase.casefold() in text]
        count = guard.push(tokens[-1])
        assert bool(count) == bool(starts)
        if count:
            assert len(tokens) - count >= safe
            assert len(folded(tokens[: len(tokens) - count + 1])) > min(starts)  # no more than the phrase is rewound
            del tokens[-count:]
        safe = len(tokens) - guard.num_held_tokens


def test_text_that_starts_no_phrase_is_not_held():
    guard = BannedPhraseMatcher(PIECES, ["abc"])
    assert [(guard.push(token), guard.num_held_tokens) for token in (2, 0, 1, 9)] == [(0, 0), (0, 1), (0, 2), (0, 0)]
