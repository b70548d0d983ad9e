"""Think time, the agent workload, and the verdict on each bottleneck when it is planted in a real daemon."""

from itertools import pairwise

import pytest

from tests.support.server import serving
from treadle.daemon.loadtest.experiments import Experiment
from treadle.daemon.loadtest.reporting.tables import verdicts
from treadle.daemon.loadtest.run import LoadRun
from treadle.daemon.loadtest.settings import Load, Workload
from treadle.daemon.loadtest.target import TargetServer
from treadle.daemon.loadtest.workloads import RequestGenerator, prepare_target


@pytest.fixture(scope="module")
def server(tiny_file):
    with serving("-m", tiny_file, "--in-process", "-t", 1, "-np", 6, "-c", 4096) as server:
        yield server


@pytest.mark.parametrize(
    ("name", "users", "prompt_tokens", "output_tokens"),
    [("slots", 36, 100, 100), ("pages", 6, 2500, 200), ("prompts", 1, 3000, 2), ("decoding", 2, 100, 400)],
)
async def test_a_planted_bottleneck_is_named(server, name, users, prompt_tokens, output_tokens):
    workload = Workload("chat", (prompt_tokens,) * 2, (output_tokens,) * 2, seed=users)
    experiment = Experiment([TargetServer(server.url)], Load(users, requests=users), workload)
    await experiment.execute()
    assert experiment.runs[0]["bottleneck"]["name"] == name, experiment.runs[0]["bottleneck"]
    assert f"the bottleneck is {name}," in verdicts(experiment.report())[-1]


async def test_an_agent_thinks_between_turns_that_grow_on_a_shared_prefix(server):
    target = TargetServer(server.url)
    workload = Workload("agent", (1000, 1000), (4, 4), turns=3)
    async with target.connected():
        await prepare_target(target, workload, 60)
        run = LoadRun(target, Load(requests=4, think_seconds=0.1), RequestGenerator(workload, target, 0, None), 0)
        await run.execute(lambda _: None)
    first, second, third, other = run.results
    assert first.prompt_tokens + 384 < second.prompt_tokens < third.prompt_tokens - 384
    assert (other.prompt_tokens < 1100, other.cached_tokens > 700) == (True, True)
    assert all(later.due_at - earlier.ended_at >= 0.05 for earlier, later in pairwise(run.results))
