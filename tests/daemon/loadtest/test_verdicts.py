"""A report claims no more than was measured, keeps its shape, and is safe to share."""

import asyncio
import json
from pathlib import Path

import pytest

from tests.daemon.loadtest.mock import STREAM_HEAD, Mock, chunk, event, reply, report_on, run_on
from tests.daemon.loadtest.test_figures import NINE, TEXT, warned
from treadle.daemon.loadtest.experiments import Experiment, measure
from treadle.daemon.loadtest.reporting.html_page import render_html_report
from treadle.daemon.loadtest.reporting.tables import verdicts
from treadle.daemon.loadtest.settings import Load, Objective, Workload
from treadle.daemon.loadtest.target import TargetServer
from treadle.workers.protocol.errors import TreadleError

QUICK = Objective({"first": 0.25})


def after(seconds):
    return lambda going: going.get_loop().call_later(seconds, going.cancel)


def test_a_sweep_stops_when_the_server_goes_down():
    def die_at_eight_users(number, body):
        if number == 1 + 2 + 4:
            Path(connections[0].transport.get_extra_info("sockname")).unlink()
        return b"" if number >= 7 else None

    class Watched(Mock):
        def __call__(self):
            connections.append(super().__call__())
            return connections[-1]

    connections = []
    report = report_on([Watched(instead=die_at_eight_users)], Load(requests=1), NINE, QUICK, sweep_limit=99)
    assert [run["users"] for run in report["runs"]] == [1, 2, 4, 8, 6]
    assert report["servers"][0]["capacity"] == {"unit": "users", "met": 4, "missed": 8}
    assert "went down" in verdicts(report)[0] and warned(report, "took no connection")


def test_a_verdict_names_the_429s_of_a_key_that_may_run_four_requests():
    def limited():
        mock = Mock(instead=lambda *_: reply(429, {"error": "too many"}) if len(mock.running) >= 4 else None)
        return mock

    (swept,) = verdicts(report_on([limited()], Load(requests=1), NINE, QUICK, sweep_limit=99))
    assert "meets the objective at 4 users, and misses it at 5. There, 1 of 5 requests failed: 1 with HTTP 429" in swept
    assert "max-concurrent" in swept
    (single,) = verdicts(report_on([limited()], Load(users=6, requests=6), NINE, QUICK))
    assert "missed the objective. There, 2 of 6 requests failed: 2 with HTTP 429" in single
    (slow,) = verdicts(report_on([Mock(slots=4)], Load(requests=1), NINE, QUICK, sweep_limit=99))
    assert slow.endswith("misses it at 5.")


@pytest.mark.parametrize("mode", [{}, {"sweep_limit": 4}, {"penalty_cost": True}])
def test_an_interrupted_experiment_has_no_verdict_and_all_its_keys(mode):
    def leaves(server):
        parts = server["summary"] or server["penalty_cost"] or server["capacity"]
        return {
            (name, key)
            for name, part in parts.items()
            for key in (part if name.startswith(("ratio", "beside")) else [None])
        }

    settings = [Mock()], Load(users=2, requests=6), NINE, QUICK
    cut, whole = report_on(*settings, during=after(1), **mode), report_on(*settings, **mode)
    assert (cut["completed"], cut["met"], cut["servers"][0]["met"], whole["met"]) == (2, None, None, True)
    assert leaves(cut["servers"][0]) == leaves(whole["servers"][0])
    assert "the objective." not in render_html_report(cut)


def test_a_rate_that_is_offered_too_briefly_to_fill_the_server_gets_a_warning():
    assert warned(run_on(Mock(), Load(rate=100, burst=1, requests=8), NINE), "keeps up with the rate")
    assert not run_on(Mock(), Load(rate=10, burst=1, requests=8), NINE)["warnings"]


def test_goodput_in_tokens_is_unknown_without_usage():
    good = run_on(Mock(has_usage=False), Load(requests=2), NINE, QUICK)["goodput"]
    assert (good["requests"], good["output_tokens_per_second"]) == (2, None)


def test_the_objective_is_reported_as_it_was_typed():
    report = report_on([Mock()], Load(requests=1), NINE, Objective({"first": 9 * 0.001}, 99.9 / 100))
    assert report["objective"] == {"limits_ms": {"first": 9}, "share": 0.999}
    assert "even at 1 user." in verdicts(report_on([Mock(0.3)], Load(requests=1), NINE, QUICK, sweep_limit=2))[0]


def test_the_cost_of_penalties_is_measured_on_the_workload_that_was_named():
    report_on([mock := Mock()], Load(users=2, requests=4), Workload("turns", output_tokens=(2, 2)), penalty_cost=True)
    assert [len(body["messages"]) for body in mock.bodies] == [1, 1, 3, 3] * 2
    assert sum("dry_multiplier" in body for body in mock.bodies) == 2

    usage = {"prompt_tokens": 1024, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1000}}
    cached = Mock(instead=lambda *_: STREAM_HEAD + chunk(TEXT + event(usage=usage) + b"data: [DONE]\n\n"))
    assert not warned(report_on([cached], Load(users=2, requests=2), Workload("shared"), penalty_cost=True), "cache")


def test_a_run_too_short_for_any_request_still_reports():
    report = report_on([Mock()], Load(users=2, seconds=0), NINE, penalty_cost=True)
    assert report["requests"] == 0 and not any(report["servers"][0]["penalty_cost"]["ratio"].values())


def test_servers_behind_one_url_are_told_apart():
    report = Experiment(
        [TargetServer("127.0.0.1:1", model=name) for name in "ab"], Load(), NINE, QUICK, sweep_limit=2
    ).report()
    assert verdicts(report)[1:] == [f"Server {n}: http://127.0.0.1:1 ({m}) finished no step." for n, m in ("1a", "2b")]


def test_no_spelling_of_a_key_gets_into_a_report():
    key, extra = 'se/sa"me', {"api_key": "barley", "route": {"Authorization": "rye"}, "max_new_tokens": 3}
    said = [key, json.dumps(key), r"se\/sa\"me", "se/sa&quot;me", "se%2Fsa%22me"]
    mock = Mock(instead=lambda *_: reply(500, {"error": " ".join(said)}))
    report = report_on([mock], Load(requests=1), Workload(extra_body=extra), api_key=key)
    assert report["runs"][0]["errors_by_cause"]["http_500"]["example"] == '[key] "[key]" [key] [key] [key]'
    assert report["workload"]["extra_body"] == extra | {"api_key": "[key]", "route": {"Authorization": "[key]"}}
    assert mock.bodies[0]["api_key"] == "barley"


async def test_a_server_that_never_answers_is_given_up_after_the_timeout():
    async with await asyncio.get_running_loop().create_server(asyncio.Protocol, "127.0.0.1", 0) as server:
        with pytest.raises(TreadleError, match=r"first request \(timeout\): no end after 0.05 s"):
            await measure(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", Load(timeout_seconds=0.05), NINE)
