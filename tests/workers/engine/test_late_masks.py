"""A row whose grammar mask is late sits steps out: nobody waits for it, and no bit of its answer changes."""

import random
import threading
from concurrent.futures import wait
from dataclasses import replace
from functools import reduce

import pytest

from tests.kernels.devices import open_device
from tests.support.engines import load_engine, start_engine
from tests.support.models import write_tiny_model
from tests.support.server import eventually
from treadle.kernels.cuda.backend import CudaBackend
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.constraints.grammars import GrammarMatcher, GrammarMatcherFactory
from treadle.workers.constraints.translator import translate
from treadle.workers.engine import late_masks
from treadle.workers.engine.engine import Engine
from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.frames import CommandFrame, ReportFrame
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.sampling_params import SamplingParams
from treadle.workers.runtime import watchdog
from treadle.workers.runtime.worker import Worker

PATIENCE_SECONDS = 60
RANDOM = SamplingParams(seed=4, temperature=1, ignore_eos=True)
PROMPT = tuple(random.Random(0).choices(range(3, 384), k=43))
WORDS = EngineRequest(1, PROMPT, 40, RANDOM, logprobs=2, grammar=translate("regex", "([a-z]{1,5} [0-9]){99}")[0])
BYSTANDER = EngineRequest(2, (7,) * 20, 30, RANDOM, tenant="bystander")
LOOP = (3 + ord("a"), 3 + ord("b"))
CASES = {
    "plain": WORDS,
    "guidance": replace(WORDS, sampling=replace(RANDOM, cfg_scale=2.5), negative_prompt=PROMPT[:21]),
    "bans": replace(WORDS, sampling=replace(RANDOM, banned_strings=("e", "th", "o", "s", "k"), repeat_penalty=1.3)),
    "context shift": replace(WORDS, prompt=PROMPT * 2, max_tokens=60, keep_tokens=4),
    "prompt logprobs": replace(WORDS, scores_prompt=True),
    "resumed": replace(WORDS, resume_tokens=LOOP),
}


class HeldConstraint:
    """A real grammar whose masks come only as the test releases them, unless `is_held` is false."""

    def __init__(self, engine, request, is_held=True, is_quick=False):
        self._matcher = GrammarMatcherFactory(engine.vocabulary).compile(request.grammar, request.resume_tokens)
        self._permits = threading.Semaphore(0 if is_held else 1 << 30)
        self.release = self._permits.release
        self.is_quick = is_quick
        self.masks = 0
        self.threads = set()

    @property
    def error(self):
        return self._matcher.error

    def fill_mask(self, allowed):
        self.masks += 1
        self.threads.add(threading.current_thread())
        assert self._permits.acquire(timeout=PATIENCE_SECONDS)
        self._matcher.fill_mask(allowed)

    def advance(self, token):
        self.threads.add(threading.current_thread())
        self._matcher.advance(token)

    def rewind(self, count):
        self.threads.add(threading.current_thread())
        self._matcher.rewind(count)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture(autouse=True)
def quick_masks_are_never_late(monkeypatch):
    monkeypatch.setattr(late_masks, "MASK_WAIT_SECONDS", PATIENCE_SECONDS)


def start(path, **settings):
    return start_engine(path, **{"threads": 1, "request_tokens": 112, "speculation": False} | settings)


def submit(engine, request, **options):
    constraint = HeldConstraint(engine, request, **options)
    engine.submit(request, constraint)
    return constraint


def steps(engine, count):
    return [event for _ in range(count) for event in engine.step()]


def joined(events, request):
    return reduce(GenerationEvent.followed_by, (event for event in events if event.request_id == request.id))


def answer(events, request):
    whole = joined(events, request)
    assert whole.finish.reason == "length"
    return whole.tokens, whole.text, whole.logprobs, whole.progress and whole.progress.logprobs


def run_on_time(engine, request):
    submit(engine, request, is_held=False, is_quick=True)
    events = []
    while engine.requests:
        events += engine.step()
        assert not engine.is_stalled
    return answer(events, request)


def release_mask(engine, request, constraint):
    """Let the request's next mask be made, and wait until it is."""
    constraint.release()
    assert wait([engine.requests[request.id].constraint.next_mask()], PATIENCE_SECONDS).done


def run_late(engine, request, constraint):
    """Run until all have ended. Each of the request's masks comes only after it has sat out a step."""
    events = steps(engine, 2)
    while request.id in engine.requests:
        state = engine.requests[request.id]
        if not state.slot.pending_tokens:
            release_mask(engine, request, constraint)
        events += steps(engine, 2)
    while engine.requests:
        events += engine.step()
    assert engine.scheduler.cache.pool.available_pages == engine.scheduler.cache.pool.total_pages
    return events


@pytest.mark.parametrize("name", CASES)
def test_late_masks_change_no_bit_and_compute_nothing_twice(tiny, name):
    request = CASES[name]
    on_time, late = start(tiny, context_shift=True), start(tiny, context_shift=True)
    expected = run_on_time(on_time, request)
    late.submit(BYSTANDER)  # Its rows overwrite the logits in every step.
    constraint = submit(late, request)
    events = run_late(late, request, constraint)
    assert answer(events, request) == expected
    assert joined(events, request).finish.shifted == (name == "context shift")
    assert late.computed_tokens == on_time.computed_tokens + len(BYSTANDER.prompt) + BYSTANDER.max_tokens - 1
    assert constraint.masks == on_time.generated_tokens
    assert (constraint.masks > request.max_tokens) == (name == "bans")  # Tokens were taken back.
    assert threading.current_thread() not in constraint.threads


@pytest.mark.parametrize("backend", ["reference", pytest.param("emulated CUDA", marks=pytest.mark.tier2)])
def test_logits_are_kept_on_the_other_backends_too(tiny, backend):
    def new_engine():
        if backend == "reference":
            return start(tiny, kernels="reference")
        config = WorkerConfig(str(tiny), 2, 256, 112, 1, batch_tokens=128, speculation=False)
        return load_engine(config, CudaBackend(open_device("shuffled"), 64 << 20))

    request = replace(CASES["guidance"], max_tokens=4)
    engine = new_engine()
    engine.submit(replace(BYSTANDER, max_tokens=8))
    events = run_late(engine, request, submit(engine, request))
    compared = slice(2) if backend == "reference" else slice(None)  # BLAS keeps no promise of a logprob's last bits.
    assert answer(events, request)[compared] == run_on_time(new_engine(), request)[compared]


def test_slow_grammars_delay_no_plain_stream_and_no_quick_or_slow_grammar_of_another_tenant(tiny):
    engine = start(tiny, batch_tokens=512)
    held = [submit(engine, replace(WORDS, id=10 + index, tenant="slow")) for index in range(8)]
    engine.submit(BYSTANDER)
    quick = [replace(WORDS, id=3, tenant="quick"), replace(WORDS, id=4, tenant="slow")]
    for request in quick:
        submit(engine, request, is_held=False, is_quick=True)
    other = replace(WORDS, id=5, tenant="also slow")
    other_constraint = submit(engine, other)
    steps(engine, 2)  # the prompts, which share their first pages
    for _ in range(10):
        release_mask(engine, other, other_constraint)
        assert sorted(event.request_id for event in engine.step() if len(event.tokens) == 1) == [2, 3, 4, 5]
    eventually(lambda: held[0].masks)
    assert sum(constraint.masks for constraint in held) == 1  # A tenant's slow masks get one thread.
    for constraint in (*held, other_constraint):
        constraint.release()


def test_a_request_that_is_preempted_while_it_waits_gives_the_same_answer(tiny):
    expected = run_on_time(start(tiny), WORDS)
    engine = start(tiny, pool_tokens=112)
    engine.submit(replace(BYSTANDER, max_tokens=80))
    constraint = submit(engine, WORDS)
    events = steps(engine, 60)
    assert engine.scheduler.preemptions == 1
    constraint.release()  # Its mask comes while it has no pages.
    events += steps(engine, 25)
    assert answer(events + run_late(engine, WORDS, constraint), WORDS) == expected
    assert constraint.masks == WORDS.max_tokens


def test_a_cancelled_request_frees_its_pages_at_once_and_its_waiting_mask_is_never_made(tiny):
    engine = start(tiny)
    first, second, third = (replace(WORDS, id=id, prompt=(id + 3,)) for id in range(3))
    constraints = [submit(engine, request) for request in (first, second, third)]
    assert steps(engine, 2) == []
    assert engine.is_stalled
    eventually(lambda: constraints[0].masks)
    assert [event.finish.reason for event in engine.cancel(first.id) + engine.cancel(second.id)] == ["cancelled"] * 2
    assert engine.scheduler.cache.pool.available_pages == engine.scheduler.cache.pool.total_pages - 1
    constraints[0].release()
    answer(run_late(engine, third, constraints[2]), third)
    assert [constraint.masks for constraint in constraints] == [1, 0, third.max_tokens]


def test_a_quick_grammar_speculates_and_a_mask_that_is_late_within_a_draft_changes_no_bit(tiny, monkeypatch):
    allowed = sum(1 << token for token in LOOP).to_bytes(48, "little")
    request = replace(WORDS, prompt=LOOP * 12, grammar=translate("regex", "(ab){99}")[0], allowed_mask=allowed)
    expected = run_on_time(start(tiny), request)
    on_time = start(tiny, speculation=True)
    assert run_on_time(on_time, request) == expected
    assert on_time.steps < request.max_tokens / 2

    monkeypatch.setattr(late_masks, "MASK_WAIT_SECONDS", 0)
    engine = start(tiny, speculation=True)
    constraint = submit(engine, request, is_quick=True)
    forward = engine.model.forward

    def forward_until_the_first_mask_is_done(images):
        forward(images)
        release_mask(engine, request, constraint)

    engine.model.forward = forward_until_the_first_mask_is_done
    events = []
    while engine.requests:
        events += engine.step()
        if engine.requests and not engine.requests[request.id].slot.pending_tokens:
            release_mask(engine, request, constraint)
    assert answer(events, request) == expected
    assert engine.accepted_tokens > 10
    assert engine.computed_tokens == on_time.computed_tokens


def test_a_slow_grammar_gets_no_draft(tiny):
    request = replace(WORDS, prompt=LOOP * 12, grammar=translate("regex", "(ab){99}")[0])
    engine = start(tiny, speculation=True)
    run_late(engine, request, submit(engine, request))
    assert engine.drafted_tokens == 0


def test_a_worker_whose_only_row_waits_sleeps_is_not_called_hung_and_wakes_for_the_mask(tiny, monkeypatch):
    monkeypatch.setattr(late_masks, "MASK_WAIT_SECONDS", 0)
    released, stalls = threading.Event(), []
    fill_mask, step = GrammarMatcher.fill_mask, Engine.step

    def held_mask(matcher, allowed):
        assert released.wait(PATIENCE_SECONDS)
        fill_mask(matcher, allowed)

    def counted_step(engine):
        events = step(engine)
        stalls.append(engine.is_stalled)
        return events

    monkeypatch.setattr(GrammarMatcher, "fill_mask", held_mask)
    monkeypatch.setattr(Engine, "step", counted_step)
    worker = Worker(WorkerConfig(str(tiny), slots=2, pool_tokens=512, request_tokens=512, threads=1))
    worker.send(CommandFrame((WORDS,)).pack())
    eventually(lambda: True in stalls and worker._watchdog._activity.kind == "sleep")
    heartbeats = 2 * int(watchdog.MIN_HANG_SECONDS / watchdog.BUSY_HEARTBEAT_SECONDS)
    assert {ReportFrame.unpack(worker.receive(0.001)).status.state for _ in range(heartbeats)} == {"ready"}
    assert stalls == [False, True]

    released.set()
    events = []
    eventually(lambda: events.extend(ReportFrame.unpack(worker.receive(1)).events) or (events and events[-1].finish))
    worker.close()
    assert len(joined(events, WORDS).tokens) == WORDS.max_tokens


def test_a_mask_that_fails_ends_its_own_request_and_no_other(tiny):
    engine = start(tiny)
    broken, sound = WORDS, replace(WORDS, id=WORDS.id + 1)

    def panic(allowed):
        raise BaseException("a panic")

    submit(engine, broken, is_quick=True).fill_mask = panic
    submit(engine, sound, is_held=False, is_quick=True)
    events = []
    while engine.requests:
        events += engine.step()
    assert "a panic" in joined(events, broken).finish.detail
    assert joined(events, sound).finish.reason == "length"
