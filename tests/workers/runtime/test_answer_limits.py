"""Thinking budgets, min_tokens, lazy grammars, line limits and the infill sampler, through an engine."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tests.support.buffers import filled
from tests.support.emulator import EmulatedDevice
from tests.support.engines import load_engine, start_engine
from tests.support.models import tiny_vocabulary, write_tiny_model
from treadle.kernels.choose import open_backend
from treadle.kernels.cuda.backend import CudaBackend
from treadle.kernels.host.candidates import PackedPieces
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.constraints.grammars import GrammarMatcherFactory
from treadle.workers.constraints.translator import translate
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.reasoning import ReasoningBudget
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.sampling.sampler import Sampler
from treadle.workers.sampling.state import SamplingState

START, END = 1, 2
PLE = tiny_vocabulary()[0].index("ple")


def spelt(text):
    return tuple(3 + byte for byte in text.encode())


def keen_on(*tokens):
    return SamplingParams(temperature=0, logit_bias=tuple((token, 200 - 50 * n) for n, token in enumerate(tokens)))


def scripted(text, **fields):
    """A request that a grammar holds to this text, a byte at a time."""
    grammar, _ = translate("regex", re.escape(text))
    single_bytes = ((1 << 259) - 1).to_bytes(48, "little")
    return EngineRequest(0, (9,), 60, keen_on(), grammar=grammar, allowed_mask=single_bytes, **fields)


def budget(tokens, is_open=True):
    return ReasoningBudget(tokens, spelt("!]>"), "<[", ("]>",), is_open)


def lazy(pattern, *triggers, sampling, **fields):
    return EngineRequest(
        0, (9,), 12, sampling, grammar=translate("regex", pattern)[0], grammar_triggers=triggers, **fields
    )


THINKING = EngineRequest(0, (9,), 8, keen_on(PLE), reasoning_budget=budget(3))
X, Y, Z = spelt("xyz")
CASES = {
    "a spent budget": (THINKING, "plepleple!]>pleple", "length"),
    "a budget of nothing": (replace(THINKING, reasoning_budget=budget(0), max_tokens=4), "!]>ple", "length"),
    "no reasoning": (replace(THINKING, reasoning_budget=budget(1, is_open=False), max_tokens=3), "ple" * 3, "length"),
    "an early end token": (EngineRequest(0, (9,), 9, keen_on(END, PLE), min_tokens=3), "ple" * 3, "eos"),
    "an early stop token": (
        EngineRequest(0, (9,), 9, keen_on(X, PLE), stop_tokens=(X,), min_tokens=2),
        "ple" * 2,
        "eos",
    ),
    "an early stop string": (EngineRequest(0, (9,), 9, keen_on(PLE), stops=("l",), min_tokens=2), "pleplep", "stop"),
}
HOST_CASES = {
    "min_tokens under a grammar": (
        EngineRequest(0, (9,), 9, keen_on(END), grammar=translate("regex", "x{1,3}")[0], min_tokens=6),
        "xxx",
        "eos",
    ),
    "too little indentation": (scripted("a\n  b\n\t  c\n d", min_indent=2), "a\n  b\n\t  c\n ", "length"),
    "time that is up": (scripted("ab\ncd", max_generation_seconds=1e-9), "ab\n", "length"),
    "time that was up before a move": (scripted("a\nb", max_generation_seconds=50, resume_seconds=51), "a\n", "length"),
    "time that is not up": (scripted("a\nb", max_generation_seconds=50), "a\nb", "eos"),
    "a trigger within a token": (lazy("le[0]{2}", "le", sampling=keen_on(PLE)), "ple00", "eos"),
    "a trigger's group": (lazy("ep?le7", "pl(eple)", sampling=keen_on(PLE)), "pleple7", "eos"),
    "a trigger that never comes": (replace(lazy("7", "x", sampling=keen_on(PLE)), max_tokens=2), "pleple", "length"),
    "a control token as a trigger": (
        lazy(r"<\|im_start\|>7", r"<\|im_start\|>", sampling=keen_on(START), shown_tokens=(START,)),
        "<|im_start|>7",
        "eos",
    ),
    "a trigger that a ban takes back": (
        lazy("xy7|z8", "xy|z", sampling=replace(keen_on(X, Y, Z), presence_penalty=120, banned_strings=("xy7",))),
        "yxz8",
        "eos",
    ),
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf", layers=1)


@pytest.fixture(scope="module")
def engine(tiny):
    return start_engine(tiny, threads=1)


def events_of(engine, request):
    grammars = GrammarMatcherFactory(engine.vocabulary)
    triggers = request.grammar_triggers
    engine.submit(
        request, request.grammar and grammars.compile(request.grammar, request.resume_tokens, triggers=triggers)
    )
    events = []
    while engine.requests:
        events += engine.step()
    return events


@pytest.mark.parametrize("name", CASES | HOST_CASES)
def test_an_answer_keeps_to_its_limits_wherever_it_is_moved(engine, name):
    request, text, reason = (CASES | HOST_CASES)[name]
    events = events_of(engine, request)
    whole = GenerationEvent.joined(events)
    assert (whole.text, whole.finish.reason) == (text, reason)
    for count in range(1, len(events)):
        resumed = replace(request, resume_tokens=GenerationEvent.joined(events[:count]).tokens)
        moved = GenerationEvent.joined(events[:count] + events_of(engine, resumed))
        assert (moved.tokens, moved.text, moved.finish.reason) == (whole.tokens, text, reason)


def test_a_gpu_keeps_to_them_with_steps_in_flight(tiny):
    config = WorkerConfig(str(tiny), 1, 64, 64, 1, batch_tokens=16)
    engine = load_engine(config, CudaBackend(EmulatedDevice(checked=False), 32 << 20))
    for request, text, reason in CASES.values():
        whole = GenerationEvent.joined(events_of(engine, request))
        assert (whole.text, whole.finish.reason) == (text, reason)


@pytest.mark.parametrize(
    ("written", "tokens", "forced"),
    [(" <[ab", 2, True), (" <[a", 2, False), ("<[a]>bcd", 3, False), ("a<[bcd", 2, False), ("<[é", 1, True)],
)
def test_a_budget_counts_only_the_reasoning_that_opens_an_answer(engine, written, tokens, forced):
    request = replace(
        THINKING, reasoning_budget=budget(tokens, is_open=False), resume_tokens=spelt(written), max_tokens=20
    )
    assert events_of(engine, request)[0].text == ("!" if forced else "ple")


def test_a_character_is_finished_before_the_reasoning_is_closed(engine):
    first, second = spelt("é")
    request = replace(
        THINKING, sampling=keen_on(second), reasoning_budget=budget(1), resume_tokens=(first,), max_tokens=5
    )
    assert GenerationEvent.joined(events_of(engine, request)).text == "é!]>"


@pytest.mark.parametrize(
    ("chances", "survivors"),
    [
        ({b"a": 0.5, b"b": 0.35, b"": 0.15}, [b""]),  # Three times 0.15, for each of 3 candidates, is above 0.85.
        ({b"a": 0.6, b"b": 0.39, b"": 0.01}, [b"a", b"b", b""]),
        ({b"a": 0.6, b"b": 0.21, b"c": 0.19}, [b"a"]),  # b has 0.21 / 0.81, which is less than a third.
        ({b"b": 0.19, b"ab": 0.18, b"c": 0.17, b"d": 0.16, b"a": 0.155, b"e": 0.145}, [b"ab"]),  # with a's share
        ({b"a": 0.19, b"b": 0.18, b"c": 0.17, b"d": 0.16, b"e": 0.155, b"f": 0.145}, [b""]),
    ],
)
def test_the_infill_sampler_keeps_what_the_model_is_sure_of(chances, survivors):
    pieces = [b"", b"a", b"ab", b"b", b"c", b"d", b"e", b"f"]  # The first is the end token.
    request = EngineRequest(0, (1,), 1, SamplingParams(samplers=("infill",)), logprobs=8, post_sampling=True)
    state = SamplingState(request, pieces, frozenset({0}), 2, packed_pieces=PackedPieces(pieces, [0]))
    backend = open_backend("reference", 1)
    logits = filled(backend, [[np.log(chances[piece]) if piece in chances else -np.inf for piece in pieces]])
    [sampled] = Sampler(backend, logits).sample(logits, {0: state}).values()
    assert [pieces[token] for token, _ in sampled.logprobs.top] == survivors
