"""Runs requests on an engine, with no thread or server around it."""

from functools import reduce

from treadle.kernels.choose import open_backend
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.runtime.loading import load_engine


def start_engine(path, *, kernels="auto", threads=2, slots=16, pool_tokens=4096, request_tokens=512, **settings):
    config = WorkerConfig(str(path), slots, pool_tokens, request_tokens, threads, kernels=kernels, **settings)
    return load_engine(config, open_backend(kernels, threads))


def run(engine, *requests):
    """Each request's events, joined into one."""
    for request in requests:
        engine.submit(request)
    events = []
    while engine.generations:
        events += engine.step()
    return [
        reduce(GenerationEvent.followed_by, (e for e in events if e.request_id == request.id)) for request in requests
    ]
