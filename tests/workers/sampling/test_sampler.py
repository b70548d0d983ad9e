import random
from contextlib import closing
from dataclasses import replace
from itertools import permutations
from math import inf

import numpy as np
import pytest

from tests.support.buffers import filled
from tests.support.sampling import PlainChain
from treadle.kernels.choose import open_backend
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import DEFAULT_ORDER, SamplingParams
from treadle.workers.sampling.sampler import Sampler
from treadle.workers.sampling.state import SamplingState

VOCAB, ENDS = 1500, frozenset({9})
PIECES = [b"a", b"b", b"c\n", b"ab", b"", *(b"w%d" % token for token in range(5, VOCAB))]
# For each setting, values that do something. Thresholds avoid the round fractions on which ties would sit exactly.
ACTIVE_VALUES = {
    "temperature": [0, 0.3, 0.7, 4],
    "dynatemp_range": [0.25, 1],
    "dynatemp_exponent": [0.5, 2],
    "smoothing_factor": [0.05, 0.5],
    "smoothing_curve": [0.5, 2],
    "top_k": [-1, 1, 5, 128, 600, 1200, VOCAB, 10**12],
    "top_p": [0.903, 0.413, 0],
    "min_p": [0.0007, 0.021, 0.51, 1],
    "top_a": [0.011, 0.71, 30],
    "top_n_sigma": [0.53, 2.7],
    "typical_p": [0, 0.313, 0.903],
    "tfs_z": [0, 0.613, 0.953],
    "xtc_probability": [0.5, 1],
    "xtc_threshold": [0.0003, 0.013, 0.21, 0.6],
    "min_keep": [2, 7, 1100],
    "mirostat_tau": [2, 7],
    "mirostat_eta": [0.5],
    "adaptive_decay": [0, 0.5],
    "repeat_penalty": [0.5, 2],
    "repeat_last_n": [-1, 0, 1, 5, 6, 10**12],
    "rep_pen_slope": [0.5, 0, 3],
    "presence_penalty": [1.5],
    "frequency_penalty": [-0.25, 0.5],
    "dry_multiplier": [1],
    "dry_base": [0.5, 1, 2],
    "dry_allowed_length": [0, 1, 3],
    "dry_penalty_last_n": [0, 2, 9],
    "ignore_eos": [True],
}
PLAIN = SamplingParams(temperature=1, top_k=0, top_p=1, min_p=0, dry_base=2)


@pytest.fixture(scope="module", params=["auto", "reference"])
def backend(request):
    with closing(open_backend(request.param, 2)) as opened:
        yield opened


def row_for(settings, prompt=(0,), pieces=PIECES, **options):
    """The `SamplingState` of a request with these settings. `options` are further fields of the request."""
    return SamplingState(EngineRequest(0, tuple(prompt), 99, settings, **options), pieces, ENDS, len(prompt) + 99)


def sample(backend, logits, rows):
    buffer = filled(backend, logits)
    choices = Sampler(backend, buffer).sample(buffer, dict(enumerate(rows)))
    return [choices[index] for index in range(len(rows))]


def random_settings(rng, values=ACTIVE_VALUES):
    """Settings with a random order of samplers, and about a third of the parameters drawn from `values`."""
    order = rng.choice([DEFAULT_ORDER, rng.sample(DEFAULT_ORDER, 12), rng.choices(DEFAULT_ORDER, k=9)])
    return replace(
        PLAIN,
        seed=rng.getrandbits(64),
        samplers=tuple(order),
        mirostat=rng.choice([0] * 8 + [1, 2]),
        adaptive_target=rng.choice([-1] * 6 + [0.1, 0.6]),
        logit_bias=tuple((token, rng.choice([-inf, -2, 3])) for token in rng.sample(range(12), rng.randrange(3))),
        **{name: rng.choice(choices) for name, choices in values.items() if rng.random() < 0.35},
    )


def random_logits(numbers, rows):
    logits = np.round(numbers.standard_normal((rows, VOCAB)) * 32) / 16  # exact in float32, and with ties
    logits[:, :10] += 7
    logits[numbers.random(logits.shape) < 0.01] = -inf
    return logits


@pytest.mark.parametrize("seed", range(8))
def test_a_mixed_batch_in_any_orders_has_the_plain_definitions_distributions(backend, seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    histories = [rng.choices(range(6), k=rng.randint(1, 20)) for _ in range(48)]
    # A dynamic temperature that runs twice can fall so low that the plain definition overflows.
    usable = (
        settings
        for settings in iter(lambda: random_settings(rng), None)
        if not settings.dynatemp_range or settings.samplers.count("temperature") < 2
    )
    rows = [row_for(next(usable), history, logprobs=128, post_sampling=True) for history in histories]
    for _ in range(6):
        logits = random_logits(numbers, len(rows))
        for row, history, values, choice in zip(rows, histories, logits, sample(backend, logits, rows), strict=True):
            coins = [row.uniform(1 + position) for position, name in enumerate(row.chain.stages) if name == "xtc"]
            firings = [coin < row.params.xtc_probability for coin in coins]
            plain = PlainChain(values, row.params, history, PIECES, ENDS, row.sampler_state, firings)
            tokens, logprobs = map(
                list, zip((choice.token, choice.logprobs.logprob), *choice.logprobs.top, strict=True)
            )
            assert len(tokens) - 1 == min(128, len(plain.ranked)), row.params
            assert plain.probabilities[choice.token] > 0
            np.testing.assert_allclose(
                np.exp(logprobs), plain.probabilities[tokens], rtol=2e-3, atol=1e-7, err_msg=str(row.params)
            )
            np.testing.assert_allclose(
                np.exp(logprobs[1:]), plain.probabilities[plain.ranked[:128]], rtol=2e-3, atol=1e-7
            )
            if choice.sampler_state is not None:
                assert choice.sampler_state == pytest.approx(plain.state_after(choice.token), abs=1e-4)
            row.advance(choice)
            history.append(choice.token)


@pytest.mark.parametrize("order", list(permutations(["penalties", "dry", "top_k"])))
@pytest.mark.parametrize("top_k", [3, 128, 1000])
def test_long_histories_over_a_large_vocabulary_are_penalised_in_any_order(backend, order, top_k):
    numbers, pieces = np.random.default_rng(top_k), [b"w"] * 13_003
    common = numbers.permutation(len(pieces))
    history = [*common[numbers.zipf(1.2, 3000) % len(pieces)].tolist(), len(pieces) - 1, 0, *[int(common[1])] * 2]
    strengths = {
        "repeat_penalty": 1.25,
        "frequency_penalty": 2**-6,
        "dry_multiplier": 0.5,
        "rep_pen_slope": top_k % 2 / 2,
    }
    settings = replace(PLAIN, samplers=order, top_k=top_k, repeat_last_n=2500, **strengths)
    row = row_for(settings, history, pieces, logprobs=128, post_sampling=True)
    for _ in range(3):
        logits = np.round(numbers.standard_normal((1, len(pieces))) * 64) / 64
        logits[0, common[:300]] += 2
        [choice] = sample(backend, logits, [row])
        plain = PlainChain(logits[0], settings, history, pieces, ENDS, None, [])
        tokens, logprobs = map(list, zip(*choice.logprobs.top, strict=True))
        np.testing.assert_allclose(np.exp(logprobs), plain.probabilities[tokens], rtol=1e-4)
        np.testing.assert_allclose(np.exp(logprobs), plain.probabilities[plain.ranked[:128]], rtol=1e-4)
        row.advance(choice)
        history.append(choice.token)


@pytest.mark.parametrize("seed", range(4))
def test_a_row_alone_gets_the_same_bits_as_in_a_mixed_batch(backend, seed):
    rng = random.Random(seed)
    rows = [row_for(random_settings(rng), [1, 0, 1], logprobs=9, post_sampling=rng.random() < 0.7) for _ in range(48)]
    logits = random_logits(np.random.default_rng(seed), len(rows))
    assert sample(backend, logits, rows) == [
        sample(backend, [row_logits], [row])[0] for row_logits, row in zip(logits, rows, strict=True)
    ]


def nearly_tied_logits(numbers, rows):
    """[rows, VOCAB] in a few clusters, each a few float32 steps across, which any rounding can reorder or tie."""
    centres = numbers.uniform(-3, 6, (rows, 6)).astype(np.float32)
    clusters = numbers.choice(6, (rows, VOCAB), p=[0.003, 0.007, 0.02, 0.07, 0.2, 0.7])
    logits = np.take_along_axis(-np.sort(-centres), clusters, axis=1)
    return (logits.view(np.int32) + numbers.integers(-4, 5, logits.shape, np.int32)).view(np.float32)


@pytest.mark.parametrize("seed", range(4))
def test_rows_with_near_ties_get_the_same_tokens_and_logprobs_in_a_mixed_batch_as_alone(backend, seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    requests = [(random_settings(rng), rng.choices(range(VOCAB), k=30), rng.random() < 0.7) for _ in range(32)]
    batched, alone = (
        [row_for(settings, prompt, logprobs=20, post_sampling=is_post) for settings, prompt, is_post in requests]
        for _ in range(2)
    )
    for _ in range(3):
        logits = nearly_tied_logits(numbers, len(requests))
        choices = sample(backend, logits, batched)
        for row_logits, batched_row, lone_row, choice in zip(logits, batched, alone, choices, strict=True):
            assert sample(backend, [row_logits], [lone_row]) == [choice], lone_row.params
            batched_row.advance(choice)
            lone_row.advance(choice)


def test_logits_that_a_temperature_rounds_into_ties_are_drawn_alike_beside_a_row_that_sorts(backend):
    logits = np.full((65, VOCAB), -inf, np.float32)
    logits[:, :64] = (np.float32(1.9).view(np.int32) + np.arange(64, dtype=np.int32)).view(np.float32)
    rows = [row_for(replace(PLAIN, top_k=128, temperature=0.7, seed=seed)) for seed in range(64)]
    neighbour = row_for(replace(PLAIN, top_k=128, dynatemp_range=0.5))
    assert sample(backend, logits, [*rows, neighbour])[:64] == sample(backend, logits[:64], rows)


def test_threads_that_share_each_rows_top_k_choose_what_one_thread_does():
    results, pieces = [], [*PIECES, *[b"w"] * 20_000]
    logits = np.round(np.random.default_rng(0).standard_normal((48, len(pieces))) * 32) / 16
    logits[:, :10] += 7
    for threads in (1, 128):
        rng, values = (
            random.Random(0),
            ACTIVE_VALUES | {"top_k": [1, 5, 128], "repeat_penalty": [2], "dry_multiplier": [1]},
        )
        rows = [row_for(random_settings(rng, values), [1, 0, 1, 0], pieces, logprobs=9) for _ in logits]
        with closing(open_backend("auto", threads)) as threaded:
            results.append(sample(threaded, logits, rows))
    assert results[0] == results[1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(6))
def test_no_setting_gives_nan_or_leaves_nothing(backend, seed):
    extremes = ACTIVE_VALUES | {
        "temperature": [-1e30, 1e-300, 1e30],
        "dynatemp_range": [1e-300, 1e30],
        "dynatemp_exponent": [0, 1e3],
        "smoothing_factor": [1e-300, 1e3],
        "smoothing_curve": [0, 1e3],
        "top_p": [1e-300, 1 - 1e-16],
        "min_p": [1e-300, 1],
        "top_a": [1e-300, 1e30],
        "top_n_sigma": [1e-300, 1e30],
        "xtc_threshold": [0, 1e-300, 0.5],
        "min_keep": [2**31 - 1],
        "mirostat_tau": [0, 1e3],
        "mirostat_eta": [0, 1e3],
        "adaptive_decay": [1],
        "repeat_penalty": [1e-3, 1e3],
        "frequency_penalty": [-1e3, 1e3],
        "dry_multiplier": [1e3],
        "dry_base": [1 + 1e-15, 1e3],
        "dry_allowed_length": [0, 2**31 - 1],
    }
    rng, rows = random.Random(seed), []
    for _ in range(100):
        settings = random_settings(rng, extremes)
        biases = rng.choice(
            [(), ((5, inf), (6, 1e300), (7, -1e300)), tuple((token, -inf) for token in range(3, VOCAB))]
        )
        rows.append(row_for(replace(settings, logit_bias=biases), (5, 6, 7) * 200, logprobs=3, post_sampling=True))
    for step in range(3):
        logits = np.random.default_rng(step).standard_normal((len(rows), VOCAB)) * [0, 1, 1e4][step]
        for row, choice in zip(rows, sample(backend, logits, rows), strict=True):
            assert np.isfinite(
                [choice.logprobs.logprob, choice.sampler_state or 0, *(logprob for _, logprob in choice.logprobs.top)]
            ).all()
            row.advance(choice)


@pytest.mark.parametrize("top_k", [0, 8])
def test_draws_follow_the_softmax_across_seeds_and_along_a_sequence(backend, top_k):
    logits = np.array([[2, 1, 1, 0, -1, 0.5, 3, -0.5, -inf]] * 100)
    rows = [row_for(replace(PLAIN, seed=seed, temperature=1.5, top_k=top_k), pieces=PIECES[:9]) for seed in range(100)]
    counts = np.zeros(9)
    for _ in range(60):
        for row, choice in zip(rows, sample(backend, logits, rows), strict=True):
            counts[choice.token] += 1
            row.advance(choice)
    expected = np.exp(logits[0, :8] / 1.5) / np.exp(logits[0] / 1.5).sum() * 6000
    assert counts[8] == 0
    assert ((counts[:8] - expected) ** 2 / expected).sum() < 24.3  # chi-squared with 7 degrees, at 1 in 1,000


@pytest.mark.parametrize("top_k", [0, 3])
def test_xtcs_coin_has_its_probability_and_is_independent_of_the_draw(backend, top_k):
    settings = replace(PLAIN, top_k=top_k, xtc_probability=0.3, xtc_threshold=0.25)
    rows = [row_for(replace(settings, seed=seed), pieces=PIECES[:4]) for seed in range(3000)]
    choices = sample(backend, [[*np.log([0.5, 0.3, 0.2]), -inf]] * len(rows), rows)
    expected = (0.7 * np.array([0.5, 0.3, 0.2]) + 0.3 * np.array([0, 0.6, 0.4])) * len(rows)
    assert ((np.bincount([choice.token for choice in choices]) - expected) ** 2 / expected).sum() < 13.8


@pytest.mark.parametrize("top_k", [0, 3])
def test_logprobs_are_the_models_own_whatever_the_samplers_did(backend, top_k):
    logits = np.random.default_rng(0).standard_normal((1, VOCAB)).astype(np.float32)
    settings = SamplingParams(top_k=top_k, temperature=0.2, logit_bias=((77, 100),), repeat_penalty=2)
    [choice] = sample(backend, logits, [row_for(settings, [77], logprobs=4)])
    logprobs = logits[0] - np.log(np.exp(logits[0]).sum())
    assert (choice.token, choice.logprobs.logprob) == (77, pytest.approx(logprobs[77]))
    np.testing.assert_allclose(
        choice.logprobs.top, [(token, logprobs[token]) for token in np.argsort(-logprobs)[:4]], rtol=1e-6
    )
