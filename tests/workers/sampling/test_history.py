import random
from collections import Counter

import numpy as np
import pytest

from tests.support.sampling import dry_penalties, window
from treadle.kernels.host.history import FusedPenalties, PenaltyEditBuffer
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.sampling.history import HistoryTracker

PIECES = [b"a", b"b", b"c\n", b"ab", b""]


def penalty_by_token(penalty, tracker):
    _, tokens, _, amounts = PenaltyEditBuffer().list_edits(penalty, [tracker.history], np.zeros(1, np.int32))
    assert len(set(tokens.tolist())) == len(tokens)
    return dict(zip(tokens.tolist(), (-amounts).tolist(), strict=True))


@pytest.mark.parametrize("seed", range(80))
def test_counts_and_matches_kept_token_by_token_and_rewound_equal_those_worked_out_afresh(seed):
    rng = random.Random(seed)
    settings = SamplingParams(
        frequency_penalty=1,
        repeat_last_n=rng.choice([-1, 1, 2, 9]),
        dry_multiplier=0.8,
        dry_allowed_length=rng.randrange(4),
        dry_penalty_last_n=rng.choice([-1, 1, 2, 3, 7, 30]),
        dry_sequence_breakers=rng.choice([(), ("\n",), ("bba", "c")]),
    )
    history = rng.choices(range(5), weights=[8, 8, 1, 1, 1], k=rng.randint(1, 40))
    tracker, prompt_tokens = HistoryTracker(settings, history, 200, PIECES, FusedPenalties()), len(history)
    for _ in range(60):
        assert penalty_by_token("PENALTIES", tracker) == Counter(window(history, settings.repeat_last_n))
        assert penalty_by_token("DRY", tracker) == pytest.approx(dry_penalties(settings, history, PIECES))
        if len(history) > prompt_tokens and rng.random() < 0.15:
            count = rng.randint(1, len(history) - prompt_tokens)
            del history[-count:]
            tracker.history.rewind(count)
        else:
            history += rng.choices(range(5), weights=[8, 8, 1, 1, 1])
            tracker.advance()
