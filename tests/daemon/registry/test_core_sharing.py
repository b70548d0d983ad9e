"""How busy workers divide a machine's cores."""

import random

from tests.support.engines import run, start_engine
from treadle.daemon.registry.core_sharing import CoreUse, share_cores
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams


def test_a_worker_has_every_core_until_another_is_busy():
    uses = dict.fromkeys(range(3), CoreUse("node", cores=12, threads=12)) | {3: CoreUse("other", 4, 4)}
    assert share_cores(uses, set()) == {0: 12, 1: 12, 2: 12, 3: 4}
    assert share_cores(uses, {0, 3}) == {0: 12, 1: 6, 2: 6, 3: 4}
    assert share_cores(uses, {0, 1}) == {0: 6, 1: 6, 2: 4, 3: 4}


def test_busy_threads_outnumber_the_cores_only_to_give_each_worker_one():
    rng = random.Random(0)
    for _ in range(500):
        cores = rng.randint(1, 64)
        uses = {worker: CoreUse("node", cores, rng.randint(1, cores)) for worker in range(rng.randint(1, 6))}
        limits = share_cores(uses, set(uses))
        assert all(1 <= limits[worker] <= use.threads for worker, use in uses.items())
        assert sum(limit for limit in limits.values() if limit > 1) <= cores
        if sum(use.threads for use in uses.values()) <= cores:
            assert limits == {worker: use.threads for worker, use in uses.items()}


def test_a_limit_that_changes_between_steps_changes_no_bit(model_files):
    request = EngineRequest(0, (5,) * 100, 40, SamplingParams(seed=3), logprobs=2)
    (expected,) = run(start_engine(model_files[0], threads=4), request)
    engine = start_engine(model_files[0], threads=4)
    engine.submit(request)
    rng = random.Random(0)
    logprobs = []
    while engine.requests:
        engine.model.backend.limit_threads(rng.randint(1, 5))
        logprobs += [entry for event in engine.step() for entry in event.logprobs]
    assert logprobs == list(expected.logprobs)
    engine.model.backend.limit_threads(1)
    engine.model.backend.close()  # which must wake the threads that sleep
