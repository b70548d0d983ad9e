"""The short form of benchmarks/chaos.py."""

import asyncio
from itertools import cycle

import pytest

from tests.support.chaos import bodies, is_leaking, run_chaos
from tests.support.server import eventually, serving


@pytest.mark.tier2
def test_every_stream_has_its_undisturbed_text_while_workers_are_killed_stopped_and_drained(tiny_file):
    with serving("-m", tiny_file, "--workers", 3, "-t", 1, "-np", 8, "-c", 2048, "--drain-timeout", 0.1) as server:
        kinds = cycle(["kill", "pause", "drain"])
        chaos = asyncio.run(run_chaos(server, bodies(99, 0, 400), kinds, gap_seconds=(0.2, 0.6)))
        assert {kind for _, kind in chaos.faults} == {"kill", "pause", "drain"}
        assert (chaos.errors, chaos.differing) == ({}, [])
        assert sum(len(outcome.answer[1]) for outcome in chaos.outcomes) > 15_000
        eventually(lambda: not is_leaking(server))
