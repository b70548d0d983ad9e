"""Grammar work stays out of everybody else's way: off the GIL, and out of other tenants' lanes."""

import os
import sys
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from tests.support.models import TINY_VOCABULARY_SIZE, write_tiny_model
from tests.support.server import eventually
from treadle.workers.constraints import grammar_threads, grammars
from treadle.workers.constraints.grammar_threads import GrammarThreads
from treadle.workers.files.gguf.model_file import open_gguf
from treadle.workers.text.vocabulary import Vocabulary

AMBIGUOUS = 'start: e\ne: e e | e " " e | /[a-z]/ | "(" e ")"'
LETTER = 3 + ord("a")


@pytest.fixture(scope="module")
def factory(tmp_path_factory):
    path = write_tiny_model(tmp_path_factory.mktemp("model") / "m.gguf")
    return grammars.GrammarMatcherFactory(Vocabulary.from_file(open_gguf(path)))


@contextmanager
def no_forced_switches():
    """Within the block, a thread loses the GIL only by releasing it."""
    usual_interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        yield
    finally:
        sys.setswitchinterval(usual_interval)


def releases_the_gil(call, patience_seconds=20):
    """Whether this thread gets to run while another repeats the call."""
    is_calling, was_seen = False, False

    def repeat():
        nonlocal is_calling
        is_calling = True
        deadline = time.monotonic() + patience_seconds
        while not was_seen and time.monotonic() < deadline:
            call()
        is_calling = False

    with no_forced_switches(), ThreadPoolExecutor(1) as thread:
        calls = thread.submit(repeat)
        while not calls.done():
            was_seen = was_seen or is_calling
            time.sleep(0)
        calls.result()
    return was_seen


def test_a_slow_grammar_makes_masks_and_consumes_tokens_without_the_gil(factory, monkeypatch):
    monkeypatch.setattr(grammars, "QUICK_MASK_SECONDS", 0)
    matcher = factory.compile(AMBIGUOUS, [LETTER] * 40)
    allowed = np.zeros(TINY_VOCABULARY_SIZE // 32, np.int32)

    assert not releases_the_gil(lambda: sum(range(1000)), patience_seconds=0.02)
    assert releases_the_gil(lambda: matcher.fill_mask(allowed))
    assert not matcher.is_quick
    assert releases_the_gil(lambda: matcher.advance(LETTER))
    assert not matcher.error


def test_other_threads_run_between_the_first_and_the_last_token_of_a_replay(factory):
    """Setting a replay up releases the GIL too, which must not be mistaken for this."""
    matcher = factory.compile("start: /a+/", [])
    seen_in_replay = threading.Event()
    replayed_tokens = 0

    def tokens():
        nonlocal replayed_tokens
        while not seen_in_replay.is_set() and replayed_tokens < 10_000:
            replayed_tokens += 1
            yield LETTER

    with no_forced_switches(), ThreadPoolExecutor(1) as thread:
        replay = thread.submit(matcher.replay, tokens())
        eventually(lambda: replayed_tokens or replay.done())
        seen_in_replay.set()
        replay.result()
    assert 0 < replayed_tokens < 10_000
    assert not matcher.error


def test_replaying_a_resumed_answer_stops_once_it_is_cancelled(factory):
    cancelled = threading.Event()
    cancelled.set()
    with pytest.raises(CancelledError):
        factory.compile(AMBIGUOUS, [LETTER] * 40, cancelled=cancelled)


@pytest.mark.parametrize("kind", grammar_threads.LANE_THREADS)
def test_a_tenant_that_fills_its_lane_holds_up_no_other_lane(kind):
    threads, released = GrammarThreads(), threading.Event()
    stuck = [threads.submit("greedy", kind, lambda: released.wait(60)) for _ in range(10)]
    others = [("other", kind), *(("greedy", other) for other in grammar_threads.LANE_THREADS if other != kind)]
    assert [threads.submit(*lane, lambda: "done").result(60) for lane in others] == ["done"] * 3
    assert 0 < eventually(lambda: sum(future.running() for future in stuck)) <= 2
    released.set()
    assert all(future.result(60) for future in stuck)


def test_an_idle_thread_ends_and_a_later_failure_reaches_its_future(monkeypatch):
    monkeypatch.setattr(grammar_threads, "IDLE_THREAD_SECONDS", 0)
    threads = GrammarThreads()
    thread = threads.submit("tenant", "compile", threading.current_thread).result(60)
    thread.join(60)
    assert not thread.is_alive()
    assert isinstance(threads.submit("tenant", "compile", sys.exit).exception(60), SystemExit)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives each thread a priority")
def test_only_slow_masks_have_a_lower_priority_than_the_engine():
    def niceness():
        return os.getpriority(os.PRIO_PROCESS, threading.get_native_id())

    threads, usual = GrammarThreads(), niceness()
    assert threads.submit("tenant", "slow mask", niceness).result(60) == min(19, usual + 10)
    assert threads.submit("tenant", "quick mask", niceness).result(60) == niceness() == usual
