"""Against a server with known delays, in virtual time, so each figure is exact."""

from itertools import islice, pairwise
from statistics import mean, stdev

import pytest
from pytest import approx

from tests.daemon.loadtest.mock import STREAM_HEAD, Mock, chunk, event, reply, report_on, run_on
from treadle.daemon.loadtest.reporting.tables import verdicts
from treadle.daemon.loadtest.run import arrival_times
from treadle.daemon.loadtest.settings import Load, Objective, Workload
from treadle.workers.protocol.errors import TreadleError

NINE = Workload(prompt_tokens=(50, 50), output_tokens=(9, 9))  # 200 + 8 x 50 = 600 ms
TEXT = event(choices=[{"delta": {"content": "a"}}])


def medians(run):
    return [run[name]["p50"] for name in ("first_token_ms", "per_token_ms", "gap_ms", "total_ms")]


def warned(report, words):
    return any(words in warning for warning in report["warnings"])


def test_a_closed_loop_reports_the_servers_delays():
    report = report_on([Mock()], Load(users=4, requests=12), NINE)
    (run,) = report["runs"]
    assert medians(run) == approx([200, 50, 50, 600])
    assert (run["seconds"], run["output_tokens_per_second"], run["most_in_flight"]) == approx((1.8, 60, 4))
    assert [report[name] for name in ("version", "requests", "errors", "output_tokens")] == [1, 12, 0, 108]
    assert report["warnings"] == []


def test_several_tokens_in_an_event_change_the_gaps_and_not_the_counts():
    run = run_on(Mock(tokens_an_event=4), Load(requests=2), NINE)
    assert medians(run) == approx([200, 50, 200, 600])
    assert run["output_tokens"] == 18


def test_a_queue_shows_in_percentiles_and_goodput():
    # Request k is due at 0.1 k and starts at 0.6 k, so its first token takes 200 + 500 k ms, for k up to 10.
    run = run_on(Mock(slots=1), Load(rate=10, burst=1, requests=11), NINE, Objective({"first": 1.8, "token": 0.06}))
    assert run["first_token_ms"] == approx({"p50": 2700, "p95": 4950, "p99": 5150, "mean": 2700, "max": 5200})
    assert run["goodput"]["missed_by"] == {"first": 7}
    assert [run["goodput"][name] for name in ("share", "met", "output_tokens_per_second")] == approx(
        [4 / 11, False, 36 / 6.6]
    )
    assert [part["first_token_ms"]["p50"] for part in run["timeline"]] == approx(list(range(200, 5201, 500)))


def test_an_open_loop_is_timed_from_the_intended_send_and_a_late_harness_says_so():
    def stall(going):
        loop = going.get_loop()
        loop.call_later(0.9, lambda: setattr(loop, "now", loop.now + 0.5))

    run = run_on(Mock(), Load(rate=1, burst=1, requests=2), NINE, during=stall)
    assert run["first_token_ms"]["max"] == approx(600)
    assert warned(run, "harness may be the bottleneck")


def test_bursts_arrive_together_and_a_duration_ends_the_sending():
    run = run_on(mock := Mock(), Load(rate=2, burst=3, seconds=4), NINE)
    assert [at - mock.arrivals[0] for at in mock.arrivals] == approx([0] * 3 + [1.5] * 3 + [3] * 3)
    assert run["seconds"] == approx(4)
    run = run_on(Mock(), Load(users=2, seconds=1), NINE)
    assert (run["completed"], run["seconds"]) == approx((4, 1.2))


def test_poisson_gaps_are_exponential_and_seeded():
    times = list(arrival_times(Load(rate=20, requests=20_000), 1))
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert (mean(gaps), stdev(gaps)) == approx((0.05, 0.05), rel=0.03)
    assert (
        list(islice(arrival_times(Load(rate=20), 1), 9))
        == times[:9]
        != list(islice(arrival_times(Load(rate=20), 2), 9))
    )


@pytest.mark.parametrize(
    ("answer", "cause", "words"),
    [
        (reply(429, {"error": {"message": "full\x1b[2J\nnow"}}), "http_429", "full␛[2J now"),
        (b"HTTP/1.1 307 X\r\nLocation: /v1/completions\r\nContent-Length: 0\r\n\r\n", "http_307", "X"),
        (reply(200, {"choices": []}), "bad_stream", "application/json"),
        (b"SSH-2.0\r\n\r\n", "bad_stream", "not HTTP"),
        (STREAM_HEAD + chunk(b"data: {oops\n\n"), "bad_stream", "{oops"),
        (STREAM_HEAD + chunk(b'data: {"choices": [3]}\n\n'), "bad_stream", "[3]"),
        (STREAM_HEAD + chunk(TEXT + event(error={"message": "died"})) + chunk(b""), "stream_error", "died"),
        (STREAM_HEAD + chunk(TEXT) + chunk(b""), "cut_short", "no finish reason"),
        (STREAM_HEAD + chunk(TEXT), "cut_short", "broke"),
        (STREAM_HEAD + chunk(b"data: [DONE]\n\n"), "cut_short", "no text"),
        (STREAM_HEAD + chunk(TEXT + event(choices=[{"finish_reason": "abort"}])) + chunk(b""), "stream_error", "abort"),
        (b"", "cut_short", "broke"),
    ],
)
def test_an_error_is_counted_by_its_cause_and_misses_the_objective(answer, cause, words):
    mock = Mock(instead=lambda number, body: answer if number == 1 else None)
    run = run_on(mock, Load(requests=3), NINE, Objective({"total": 9}))
    assert (run["completed"], run["errors"], run["output_tokens"], run["goodput"]["met"]) == (2, 1, 18, False)
    assert list(run["errors_by_cause"]) == [cause]
    assert words in run["errors_by_cause"][cause]["example"]


def test_a_request_that_takes_too_long_is_hung_up_on():
    run = run_on(mock := Mock(), Load(requests=1, timeout_seconds=0.3), NINE)
    assert (list(run["errors_by_cause"]), run["seconds"], mock.abandoned) == (["timeout"], approx(0.3), 1)


def test_comments_carriage_returns_and_a_missing_done_are_read():
    end = event(choices=[{"finish_reason": "length"}], usage={"prompt_tokens": 50, "completion_tokens": 9})
    data = (b": ping\n\nevent: message\n" + TEXT.replace(b"data: ", b"data:") + end).replace(b"\n", b"\r\n")
    answer = STREAM_HEAD + b"".join(chunk(data[at : at + 1]) for at in range(len(data))) + chunk(b"")
    assert run_on(Mock(instead=lambda *_: answer), Load(requests=1), NINE)["output_tokens"] == 9


def test_a_server_without_usage_is_not_credited_with_tokens():
    report = report_on([Mock(has_usage=False)], Load(requests=2), NINE, Objective({"token": 1}))
    (run,) = report["runs"]
    assert (run["output_tokens"], run["output_tokens_per_second"], run["per_token_ms"]) == (0, None, None)
    assert (report["met"], run["goodput"]["missed_by"]) == (False, {"no_usage": 2})
    assert warned(report, "2 of 2 answers had no usage")


def test_answers_of_the_wrong_length_or_in_one_lump_are_reported():
    run = run_on(Mock(stops_at=5), Load(requests=2), NINE)
    assert (run["output_tokens"], run["wrong_length"]) == (10, 2)
    assert warned(run, "not of the length asked for")
    end = event(choices=[{"finish_reason": "length"}], usage={"completion_tokens": 40})
    lump = STREAM_HEAD + chunk(40 * TEXT + end) + chunk(b"")
    assert warned(run_on(Mock(instead=lambda *_: lump), Load(requests=2), NINE), "one piece")


def test_a_load_that_was_cut_down_meets_no_objective():
    generous = Objective({"total": 9})
    short_answers = run_on(Mock(stops_at=5), Load(requests=2), NINE, generous)["goodput"]
    assert (short_answers["met"], short_answers["missed_by"]) == (False, {"wrong_length": 2})
    usage = {"prompt_tokens": 20, "completion_tokens": 9}
    truncating = Mock(instead=lambda *_: STREAM_HEAD + chunk(TEXT + event(usage=usage) + b"data: [DONE]\n\n"))
    short_prompts = run_on(truncating, Load(requests=2), Workload("chat", (400, 400), (9, 9)), generous)["goodput"]
    assert (short_prompts["met"], short_prompts["missed_by"]) == (False, {"short_prompt": 2})


def test_a_run_that_finds_its_prompts_in_the_cache_is_reported():
    usage = {"prompt_tokens": 50, "completion_tokens": 9, "prompt_tokens_details": {"cached_tokens": 49}}
    answer = STREAM_HEAD + chunk(TEXT + event(usage=usage) + b"data: [DONE]\n\n")
    assert warned(run_on(Mock(instead=lambda *_: answer), Load(requests=2), NINE), "98% of the prompts")


def test_an_interrupted_run_reports_what_had_ended():
    def interrupt(going):
        going.get_loop().call_later(1.5, going.cancel)

    report = report_on([mock := Mock()], Load(users=3, seconds=60), NINE, during=interrupt)
    assert (report["interrupted"], report["completed"], report["errors"]) == (True, 6, 0)
    assert report["runs"][0]["cancelled"] == mock.abandoned == 3


def test_the_key_is_sent_and_never_shown():
    assert run_on(Mock(key="sesame"), Load(requests=1), NINE, api_key="sesame")["completed"] == 1
    with pytest.raises(TreadleError, match=r"bad key .*\[key\].*check --api-key"):
        run_on(Mock(key="sesame"), Load(requests=1), NINE, api_key="barley")


@pytest.mark.parametrize(
    ("first", "limit", "met", "missed"), [(1, 99, 5, 6), (16, 99, 5, 6), (1, 3, 3, None), (5, 5, 5, None)]
)
def test_a_sweep_finds_the_servers_slots(first, limit, met, missed):
    load, short = Load(users=first, requests=1), Workload(output_tokens=(2, 2))
    report = report_on([Mock(slots=5)], load, short, Objective({"first": 0.25}, 1), sweep_limit=limit)
    assert report["servers"][0]["capacity"] == {"unit": "users", "met": met, "missed": missed}


def test_a_sweep_of_rates_finds_each_servers_own_and_gives_up_on_a_hopeless_one():
    mocks = [Mock(slots=1), Mock(first_seconds=0.3)]  # the first serves one request in 250 ms
    load, short = Load(rate=3, burst=1, requests=6), Workload(output_tokens=(2, 2))
    report = report_on(mocks, load, short, Objective({"first": 0.201}), sweep_limit=99)
    found, hopeless = (server["capacity"] for server in report["servers"])
    assert 4 / 1.1 <= found["met"] <= 4 < found["missed"] <= 4.4
    assert (hopeless["met"], hopeless["missed"], report["met"]) == (None, 0.375, False)


def test_servers_are_compared_in_alternating_rounds_on_the_same_fresh_prompts():
    steady = Mock()
    slowing = Mock(token_seconds=lambda mock: 0.05 * len(mock.bodies))
    report = report_on([steady, slowing], Load(requests=1), NINE, rounds=3)
    assert [run["server"] for run in report["runs"]] == [0, 1, 1, 0, 0, 1]
    summary = report["servers"][1]["summary"]
    assert summary["per_token_ms_p50"] == approx({"min": 50, "median": 100, "max": 150})
    assert summary["ratio_to_first"]["per_token_ms_p50"] == approx({"min": 1, "median": 2, "max": 3})
    assert steady.bodies == slowing.bodies
    assert len({body["messages"][0]["content"] for body in steady.bodies}) == 3


def test_the_cost_of_penalties_is_that_to_plain_users():
    def step_seconds(mock):
        return 0.08 if any("dry_multiplier" in stream.body for stream in mock.running) else 0.05

    report = report_on([Mock(token_seconds=step_seconds)], Load(users=4, requests=4), NINE, rounds=2, penalty_cost=True)
    cost = report["servers"][0]["penalty_cost"]
    assert cost["beside_plain"]["per_token_ms_p50"]["median"] == approx(50)
    assert cost["beside_penalised"]["per_token_ms_p50"]["median"] == approx(80)
    assert "+60.0%" in verdicts(report)[0]
