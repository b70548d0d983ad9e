import random

import pytest

from treadle.workers.constraints.banned_phrases import PhraseGuard

PIECES = [b"a", b"B", b"c", b"Ab", b"bca", b"", b"\xc3", b"\x89", b"\xc3\xa9", b" "]


def folded(tokens):
    return b"".join(PIECES[token] for token in tokens).decode(errors="replace").casefold()


@pytest.mark.parametrize("seed", range(60))
def test_no_phrase_gets_out_and_nothing_that_got_out_is_taken_back(seed):
    rng = random.Random(seed)
    phrases = ["".join(rng.choices("aAbcÉ", k=rng.randint(1, 4))) for _ in range(rng.randint(1, 4))]
    guard, tokens, safe = PhraseGuard(PIECES, phrases), [], 0
    for _ in range(200):
        tokens.append(rng.randrange(len(PIECES)))
        starts = [at for phrase in phrases if (at := folded(tokens).find(phrase.casefold())) >= 0]
        count = guard.push(tokens[-1])
        assert bool(count) == bool(starts)
        if count:
            assert len(tokens) - count >= safe
            assert len(folded(tokens[: len(tokens) - count + 1])) > min(starts)  # no more than the phrase is taken back
            del tokens[-count:]
        safe = len(tokens) - guard.held


def test_text_that_starts_no_phrase_is_not_held():
    guard = PhraseGuard(PIECES, ["abc"])
    assert [(guard.push(token), guard.held) for token in (2, 0, 1, 9)] == [(0, 0), (0, 1), (0, 2), (0, 0)]
