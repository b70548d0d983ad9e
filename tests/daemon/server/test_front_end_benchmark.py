"""The benchmark of the daemon's capacity, whose stand-in worker must keep up with the real one's interface."""

import argparse

import pytest

from benchmarks import front_end


@pytest.mark.tier2
def test_the_benchmark_counts_the_tokens_of_every_event(monkeypatch):
    monkeypatch.setattr(front_end, "REQUESTS_A_CLIENT", 1)
    args = argparse.Namespace(streams=50, rate=100, tokens_a_frame=4, workers=1, seconds=1, apis=["chat"])
    figures = front_end.measure_tree(front_end.THIS_TREE, args)["chat"]
    assert figures["tokens an event"] == pytest.approx(4, abs=0.5)
    assert figures["requests a CPU second"] > 0
