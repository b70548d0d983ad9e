import random
from contextlib import closing
from math import inf

import numpy as np
import pytest

from tests.support.buffers import filled
from tests.support.sampling import distribution, dry_penalties
from treadle.kernels.choose import open_backend
from treadle.workers.protocol import Request, Sampling
from treadle.workers.sampling.dry import Dry
from treadle.workers.sampling.row import Row
from treadle.workers.sampling.sampler import Sampler

VOCAB, ENDS = 1500, frozenset({9})
PIECES = [b"a", b"b", b"c\n", b"ab", b"", *(b"w%d" % token for token in range(5, VOCAB))]


@pytest.fixture(scope="module", params=["auto", "reference"])
def backend(request):
    with closing(open_backend(request.param, 2)) as opened:
        yield opened


def sample(backend, logits, rows):
    choices = Sampler(backend, filled(backend, logits)).sample(dict(enumerate(rows)))
    return [choices[index] for index in range(len(rows))]


def random_settings(rng):
    return Sampling(
        seed=rng.getrandbits(64),
        temperature=rng.choice([0, 0.3, 1, 4]),
        top_k=rng.choice([-1, 0, 1, 5, 128, 600, 1200, VOCAB, 10**12]),
        top_p=rng.choice([1, 0.9, 0.4, 0]),
        min_p=rng.choice([0, 0.02, 0.5, 1]),
        repeat_penalty=rng.choice([1, 1, 0.5, 2]),
        repeat_last_n=rng.choice([-1, 0, 1, 6, 10**12]),
        presence_penalty=rng.choice([0, 0, 1.5]),
        frequency_penalty=rng.choice([0, 0, -0.25, 0.5]),
        dry_multiplier=rng.choice([0, 1]),
        dry_base=rng.choice([0.5, 1, 2]),
        dry_allowed_length=rng.randrange(4),
        dry_penalty_last_n=rng.choice([-1, 0, 2, 9]),
        logit_bias=tuple((token, rng.choice([-inf, -2, 3])) for token in rng.sample(range(12), rng.randrange(3))),
        ignore_eos=rng.random() < 0.5,
    )


@pytest.mark.parametrize("seed", range(6))
def test_a_mixed_batch_draws_what_the_plain_definitions_would(backend, seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    histories = [rng.choices(range(6), k=rng.randint(1, 20)) for _ in range(32)]
    rows = [Row(Request(0, tuple(history), 99, random_settings(rng)), PIECES, ENDS) for history in histories]
    for _ in range(12):
        logits = np.round(numbers.standard_normal((len(rows), VOCAB)) * 32) / 16  # exact in float32, and with ties
        logits[:, :10] += 7
        for row, history, values, choice in zip(rows, histories, logits, sample(backend, logits, rows), strict=True):
            chances = distribution(values, row.settings, history, PIECES, ENDS)
            # Whole rows are drawn from in the order of their ids, and candidates from the best down.
            order = np.arange(VOCAB) if row.is_wide else np.argsort(-chances, kind="stable")
            reached = chances[order].cumsum()[order == choice.token][0]
            assert chances[choice.token] > 0
            assert reached - chances[choice.token] - 1e-5 <= row.uniform() <= reached + 1e-5
            row.advance(choice.token)
            history.append(choice.token)


@pytest.mark.parametrize("top_k", [0, 8])
def test_draws_follow_the_softmax_across_seeds_and_along_a_sequence(backend, top_k):
    logits = np.array([[2, 1, 1, 0, -1, 0.5, 3, -0.5, -inf]] * 100)
    rows = [Row(Request(0, (0,), 99, Sampling(seed, 1.5, top_k, 1, 0)), PIECES[:9], frozenset()) for seed in range(100)]
    counts = np.zeros(9)
    for _ in range(60):
        for row, choice in zip(rows, sample(backend, logits, rows), strict=True):
            counts[choice.token] += 1
            row.advance(choice.token)
    expected = np.exp(logits[0, :8] / 1.5) / np.exp(logits[0] / 1.5).sum() * 6000
    assert counts[8] == 0
    assert ((counts[:8] - expected) ** 2 / expected).sum() < 24.3  # chi-squared with 7 degrees, at 1 in 1,000


@pytest.mark.parametrize("top_k", [0, 3])
def test_logprobs_are_the_models_own_whatever_the_samplers_did(backend, top_k):
    logits = np.random.default_rng(0).standard_normal((1, VOCAB)).astype(np.float32)
    settings = Sampling(top_k=top_k, temperature=0.2, logit_bias=((77, 100),), repeat_penalty=2)
    [choice] = sample(backend, logits, [Row(Request(0, (77,), 9, settings, logprobs=4), PIECES, ENDS)])
    logprobs = logits[0] - np.log(np.exp(logits[0]).sum())
    assert (choice.token, choice.logprobs.logprob) == (77, pytest.approx(logprobs[77]))
    np.testing.assert_allclose(choice.logprobs.top, [(id, logprobs[id]) for id in np.argsort(-logprobs)[:4]], rtol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("top_k", [0, 50])
@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-300},
        {"temperature": 1e300},
        {"logit_bias": ((5, inf), (6, 1e300), (7, -1e300)), "repeat_penalty": 1e-3},
        {"logit_bias": ((5, -1e300),), "repeat_penalty": 1e3, "frequency_penalty": -1e3},
        {"dry_multiplier": 1e3, "dry_base": 1e3},
        {"dry_multiplier": 1e3, "dry_base": 1 + 1e-15},
        {"min_p": 1e-300, "top_p": 1 - 1e-16},
    ],
)
def test_extreme_settings_still_give_a_token(backend, top_k, extreme):
    row = Row(Request(0, (5, 6, 7) * 500, 9, Sampling(top_k=top_k, **extreme)), PIECES, ENDS)
    [choice] = sample(backend, np.random.default_rng(0).standard_normal((1, VOCAB)), [row])
    assert 0 <= choice.token < VOCAB


@pytest.mark.parametrize("seed", range(60))
def test_dry_kept_token_by_token_equals_dry_worked_out_afresh(seed):
    rng = random.Random(seed)
    settings = Sampling(
        dry_multiplier=0.8,
        dry_allowed_length=rng.randrange(4),
        dry_penalty_last_n=rng.choice([-1, 1, 2, 3, 7, 30]),
        dry_sequence_breakers=rng.choice([(), ("\n",), ("bba", "c")]),
    )
    tokens = rng.choices(range(5), weights=[8, 8, 1, 1, 1], k=80)
    history = tokens[: rng.randint(1, 40)]
    dry = Dry(settings, history, PIECES)
    for token in tokens[len(history) :]:
        expected = {token: -penalty for token, penalty in dry_penalties(settings, history, PIECES).items()}
        assert dry.biases() == pytest.approx(expected)
        history.append(token)
        dry.advance()
