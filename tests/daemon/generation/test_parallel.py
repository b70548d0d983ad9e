"""Faults with parallel slots that users of other servers have met, on the real model."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from typing import NamedTuple

import pytest

from tests.daemon.calls import COMP, GREEDY, STORY, filler, whole_text
from tests.support.models import smol_model
from tests.support.server import eventually, serving

WORDS = ["maple", "copper", "violet", "harbor", "pepper", "marble", "falcon", "cotton"]
COIN = {"temperature": 5, "top_p": 1, "min_p": 0, "logit_bias": [[" cat", 100], [" dog", 100]]}  # tests the RNG alone
ENDLESS = STORY | {"max_tokens": 4000, "ignore_eos": True}


class TokenCounts(NamedTuple):
    prefilled: int
    generated: int


def token_counts(server):
    """The totals of a daemon's only worker, both as of the same step."""
    (worker,) = server.workers()
    return TokenCounts(worker["computed_tokens"] - worker["generated_tokens"], worker["generated_tokens"])


@pytest.fixture(scope="module")
def one_slot_server():
    with serving("-m", smol_model(), "--in-process", "-np", 1) as server:
        yield server


@pytest.mark.tier2
def test_one_clients_prompt_never_shapes_anothers_answer(cramped_server, one_slot_server):
    def answer(server, word, **more):
        return whole_text(server, COMP, GREEDY | {"prompt": " ".join([word] * 20)} | more)

    cold = {word: answer(one_slot_server, word, cache_prompt=False) for word in WORDS}
    with ThreadPoolExecutor(len(WORDS)) as clients:
        rounds = list(clients.map(lambda word: [answer(cramped_server, word) for _ in range(10)], WORDS))
    for word, answers in zip(WORDS, rounds, strict=True):
        assert answers == [cold[word]] * 10
        assert not any(other in cold[word] for other in WORDS if other != word)


@pytest.mark.parametrize("more", [{"temperature": 1}, COIN])
def test_a_seeded_answer_does_not_change_with_other_traffic(smol_server, more):
    body = STORY | more | {"seed": 11, "logprobs": 5, "ignore_eos": True}
    alone = smol_server.ask(COMP, body)["choices"]
    with ExitStack() as others:
        for _ in range(3):
            next(others.enter_context(smol_server.stream(COMP, ENDLESS | {"temperature": 1})))
        assert smol_server.ask(COMP, body)["choices"] == alone
    assert whole_text(smol_server, COMP, body | {"seed": 12}) != alone[0]["text"]


@pytest.mark.tier2
def test_a_long_prompt_freezes_neither_other_streams_nor_the_health_check(smol_server):
    prompt_tokens = 6000
    long = {"prompt": filler(smol_server, prompt_tokens), "max_tokens": 1, "cache_prompt": False}
    generated_at = {}  # the tokens generated, by how many of the long prompt's had been computed
    with ThreadPoolExecutor(1) as thread, smol_server.stream(COMP, ENDLESS) as stream:
        next(stream)
        before = token_counts(smol_server)
        long_answer = thread.submit(smol_server.ask, COMP, long)
        while not long_answer.done():
            next(stream)
            assert smol_server.health() == 200
            counts = token_counts(smol_server)
            generated_at[counts.prefilled - before.prefilled] = counts.generated
        long_answer.result()
    # Each of these was seen in mid-prefill, after an event of the stream and an answer to the health check.
    generated = [count for prefilled, count in generated_at.items() if 0 < prefilled < prompt_tokens - 1]
    assert len(generated) >= 4
    assert all(earlier < later for earlier, later in pairwise(generated))


@pytest.mark.parametrize("stream", [True, False])
def test_work_stops_when_its_client_leaves(one_slot_server, stream):
    before = token_counts(one_slot_server)
    with one_slot_server.sending("POST", COMP, ENDLESS | {"stream": stream}):
        eventually(one_slot_server.busy_slots)
    eventually(lambda: not one_slot_server.busy_slots())
    assert token_counts(one_slot_server).generated - before.generated < ENDLESS["max_tokens"] // 2


def test_a_request_abandoned_in_the_queue_is_never_run(one_slot_server):
    abandoned = ENDLESS | {"prompt": filler(one_slot_server, 100)}
    with one_slot_server.stream(COMP, ENDLESS) as running:
        next(running)
        before = token_counts(one_slot_server).prefilled
        with one_slot_server.stream(COMP, abandoned):  # its headers show that it was queued
            pass
        assert one_slot_server.health() == 200  # a later connection, by which time the close has been seen
    eventually(lambda: not one_slot_server.busy_slots())
    assert token_counts(one_slot_server).prefilled <= before + 1


def test_requests_that_each_fit_all_finish_though_together_they_overfill_the_pool(cramped_server):
    context = cramped_server.get("/props").json["default_generation_settings"]["n_ctx"]
    prompts = [filler(cramped_server, context * 9 // 10, word) for word in WORDS[:4]]
    with ThreadPoolExecutor(4) as clients:
        replies = clients.map(
            lambda text: cramped_server.ask(COMP, GREEDY | {"prompt": text, "ignore_eos": True}), prompts
        )
        assert [reply["usage"]["completion_tokens"] for reply in replies] == [32] * 4
