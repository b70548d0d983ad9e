"""Encoders in a worker: packing, fairness, the same bits in any batch, and every backend against NumPy's."""

import random
from contextlib import ExitStack
from itertools import chain

import numpy as np
import pytest

from tests.support.architectures import converted
from tests.support.cards import Cards
from tests.support.encoders import MAX_TOKENS, WIDTH, write_encoder
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.engine.encoder_engine import EncoderRequest, InputScheduler
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.memory.planner import PROCESS_BYTES, plan_memory, useful_ram_bytes
from treadle.workers.models.spec import ModelSpec
from treadle.workers.protocol.frames import CommandFrame
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.runtime.drivers import EncoderDriver
from treadle.workers.runtime.startup import open_engine

MODELS = {"bert": ("bert", True), "xlm-roberta": ("xlm-roberta", True), "nomic": ("nomic_bert", False)}
_RNG = random.Random(0)
INPUTS = [tuple(_RNG.choices(range(5, 50), k=length)) for length in (MAX_TOKENS, 1, 7, 17, 2, 33, 9)]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    return {
        name: converted(write_encoder(root / name, model_type, reranks=reranks))
        for name, (model_type, reranks) in MODELS.items()
    }


@pytest.fixture
def start():
    with ExitStack() as opened:

        def start(path, **settings):
            config = WorkerConfig(str(path), free_ram_bytes=1 << 30, **settings)
            return opened.enter_context(open_engine(config, lambda _: None))

        yield start


def packed(request_id, inputs, pooling="mean", **fields):
    tokens, lengths = tuple(chain.from_iterable(inputs)), tuple(map(len, inputs))
    return EngineRequest(request_id, tokens, 0, pooling=pooling, input_lengths=lengths, **fields)


def embeddings(engine, *requests):
    for request in requests:
        engine.submit(request)
    finishes = {}
    while engine.requests:
        finishes |= {event.request_id: event.finish for event in engine.step()}
    return [np.frombuffer(finishes[request.id].embedding, "<f4") for request in requests]


def every_pooling(engine, inputs):
    spec = engine.model.spec
    requests = [packed(index, inputs, pooling) for index, pooling in enumerate(["mean", "cls", "last", "none"])]
    if spec.can_rank:
        query_lengths = (1,) * len(inputs) if spec.token_type_count > 1 else ()
        requests.append(packed(4, inputs, "rank", query_lengths=query_lengths))
    return embeddings(engine, *requests)


@pytest.mark.parametrize("name", MODELS)
def test_an_inputs_bits_depend_on_neither_its_batch_nor_the_threads_and_agree_with_numpy(start, paths, name):
    together = every_pooling(start(paths[name], threads=3).engine, INPUTS)
    lone_engine = start(paths[name], batch_tokens=1).engine
    alone = [every_pooling(lone_engine, [tokens]) for tokens in INPUTS]
    expected = every_pooling(start(paths[name], kernels="reference").engine, INPUTS)
    for index, values in enumerate(together):
        assert values.tobytes() == b"".join(results[index].tobytes() for results in alone)
        np.testing.assert_allclose(values, expected[index], atol=1e-4)


def test_the_poolings_are_the_mean_the_first_and_the_last_of_the_tokens_states(start, paths):
    mean, first, last, states = every_pooling(start(paths["nomic"]).engine, INPUTS[2:3])
    states = states.reshape(-1, WIDTH)
    np.testing.assert_allclose([mean, first, last], [states.mean(axis=0), states[0], states[-1]], atol=1e-6)


def test_many_short_inputs_share_a_step(start, paths):
    engine = start(paths["bert"], batch_tokens=200).engine
    embeddings(engine, *(packed(index, [(7,) * 10] * 10) for index in range(6)))
    assert (engine.steps, engine.computed_tokens) == (3, 600)


def test_a_query_goes_ahead_of_a_large_call_and_a_flood_of_queries_starves_nobody():
    rng = random.Random(1)
    scheduler = InputScheduler(batch_tokens=32, max_inputs=4)
    large = EncoderRequest(packed(0, [(1,) * rng.randint(1, 40) for _ in range(50)]))
    query = EncoderRequest(packed(1, [(1, 2, 3)]))
    assert [request for request, _ in scheduler.schedule([large, query])] == [query]
    for step_number in range(100):
        queries = [EncoderRequest(packed(2, [(1,) * rng.randint(1, 8)])) for _ in range(8)]
        step = scheduler.schedule([large, *queries])
        assert len(step) == 1 or (len(step) <= 4 and sum(len(item.tokens) for _, item in step) <= 32), step_number
    assert not large.waiting


def test_a_request_ends_once_when_it_is_cancelled_preempted_or_out_of_bounds(start, paths):
    driver = EncoderDriver(start(paths["nomic"], batch_tokens=8).engine)
    bad = [packed(3, [(1,) * (MAX_TOKENS + 1)]), packed(4, [(9999,)]), packed(5, [(1,)], "rank"), packed(6, [()])]
    refusals = driver.handle(CommandFrame((packed(1, INPUTS), packed(2, INPUTS), *bad)))
    assert [(event.request_id, event.finish.reason) for event in refusals] == [(n, "error") for n in range(3, 7)]
    assert driver.engine.step() == []
    events = driver.handle(CommandFrame(cancel=(1, 1), preempt=(2,)))
    ends = [(event.request_id, event.finish.is_preempted, event.finish.prefilled_tokens) for event in events]
    assert ends == [(1, False, MAX_TOKENS), (2, True, 0)]
    assert not driver.is_busy


def test_an_encoder_is_planned_with_no_pool_whatever_memory_is_free(paths):
    file = open_gguf(paths["nomic"])
    spec, config = ModelSpec.from_file(file), WorkerConfig("", free_ram_bytes=1 << 40)
    for free_bytes in ([], [80 << 30]):
        [run] = plan_memory(config, spec, free_bytes).runs
        assert run.footprint.pool_bytes == 0
        assert file.size_bytes < run.footprint.total_bytes < (32 << 20 if free_bytes else 4 << 20)
    assert useful_ram_bytes(config, spec) < PROCESS_BYTES + (4 << 20)


@pytest.mark.tier2
@pytest.mark.parametrize(("name", "gpu_layers"), [("bert", None), ("nomic", None), ("xlm-roberta", 1)])
def test_an_emulated_gpu_agrees_with_numpy_in_just_the_planned_memory(start, paths, monkeypatch, name, gpu_layers):
    cards = Cards([700 << 20]).install(monkeypatch)
    loaded = start(paths[name], gpus=1, needs_gpu=True, gpu_layers=gpu_layers, batch_tokens=MAX_TOKENS)
    inputs = INPUTS[1:5]
    found = every_pooling(loaded.engine, inputs)
    assert cards.opened[-1].allocated_bytes == loaded.plan.gpu_bytes
    for values, expected in zip(
        found, every_pooling(start(paths[name], kernels="reference").engine, inputs), strict=True
    ):
        np.testing.assert_allclose(values, expected, atol=0.02)
    assert embeddings(loaded.engine, packed(0, inputs[:1]))[0].tobytes() == found[0][:WIDTH].tobytes()
