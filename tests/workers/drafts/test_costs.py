"""Timings correct the first estimates of what steps and passes cost."""

import random

import pytest

from treadle.workers.drafts.costs import PassCosts, StepCosts


@pytest.mark.parametrize("true_cost", [lambda rows: 20 + rows, lambda rows: 1 + rows, lambda rows: max(4, rows)])
def test_the_cost_of_rows_is_learnt_through_noise_hiccups_and_a_machine_that_slows_down(true_cost):
    rng, steps = random.Random(0), StepCosts(free_rows=5, max_rows=16)
    passes = PassCosts(steps, weight_share=0.05, arithmetic_share=0.05)
    for step in range(1000):
        rows, slowness = rng.randint(1, 6), 1 + step / 200
        noise = 10 if rng.random() < 0.02 else rng.uniform(0.95, 1.05)
        steps.record(1, rows, true_cost(rows) * slowness * noise)
        passes.record(1, 0.2 * true_cost(1) * slowness)
    for rows in range(2, 7):
        assert steps.step_cost(rows) / steps.step_cost(1) == pytest.approx(true_cost(rows) / true_cost(1), rel=0.12)
    assert passes.pass_cost(1) / steps.step_cost(1) == pytest.approx(0.2, rel=0.12)
