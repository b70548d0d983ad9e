"""The search, on curves whose low point is known."""

from math import exp, log, sin

import pytest

from treadle.workers.evaluation.rope_tuner import RopeTuner, TrialScores
from treadle.workers.models.rope_scaling import ContextExtension, context_extensions


def tuned(base, tokens, perplexity, trials=60):
    tuner = RopeTuner(ContextExtension("own", base, 1.0), context_extensions(base, 64, 8192, tokens))
    tuner.run(lambda setting: TrialScores(*[perplexity(setting)] * 3), lambda: len(tuner.trials) < trials)
    return tuner


@pytest.mark.parametrize("low", [4e4, 2.5e5, 3e6])
def test_it_finds_the_best_base_and_then_stops(low):
    tuner = tuned(
        1e5, 16384, lambda setting: 10 * exp(log(setting.freq_base / low) ** 2 + 9 * (1 - setting.freq_scale))
    )
    assert tuner.best.setting.freq_base == pytest.approx(low, rel=0.1)
    assert len(tuner.trials) < 40


@pytest.mark.parametrize("is_yarn", [True, False])
def test_it_finds_the_best_scale_in_the_right_family(is_yarn):
    tuner = tuned(
        1e5, 16384, lambda setting: (10 + (setting.is_yarn != is_yarn)) * exp(log(setting.freq_scale / 0.3) ** 2)
    )
    assert (tuner.best.setting.freq_scale, tuner.best.setting.is_yarn) == (pytest.approx(0.3, rel=0.1), is_yarn)


def test_it_crosses_a_rough_plateau():
    tuner = tuned(
        1000,
        1024,
        lambda setting: min(
            4000 + 900 * sin(setting.freq_base), 18 * exp(min(9, 2 * log(setting.freq_base / 1e5) ** 2))
        ),
    )
    assert tuner.best.scores.perplexity < 18.5


def test_with_nothing_coherent_it_says_so_and_keeps_to_its_budget():
    tuner = tuned(1e5, 1 << 20, lambda setting: 5000 + sin(setting.freq_base), trials=9)
    assert (len(tuner.trials), tuner.is_coherent(tuner.best)) == (9, False)
