"""The policy for lost workers, by itself. What it does to requests is in test_router.py."""

import pytest

from treadle.daemon.routing.failover import HealthTimeouts, HeartbeatMonitor, RestartBackoff, WorkerExit
from treadle.workers.protocol.status import WorkerStatus

CRASH = WorkerExit.crashed("its process died")


def ticks_until(monitor, condition, is_busy=True):
    monitor.reset()
    for ticks in range(1, 2000):
        monitor.tick(is_busy)
        if condition():
            return ticks
    return None


@pytest.mark.parametrize(
    ("status", "ticks", "cause", "blame"),
    [
        (WorkerStatus("ready"), 101, "it stopped sending heartbeats", "freeze"),
        (WorkerStatus("loading", pid=7), 1201, "it stopped sending heartbeats", "none"),
        (WorkerStatus("loading"), 1201, "it was never started", "none"),
    ],
)
def test_a_silent_worker_is_lost_after_ten_seconds_or_two_minutes_while_it_loads(status, ticks, cause, blame):
    monitor = HeartbeatMonitor(HealthTimeouts())
    assert ticks_until(monitor, lambda: monitor.loss(status)) == ticks
    assert monitor.loss(status) == WorkerExit(cause, blame)


def test_only_a_busy_worker_with_a_peer_of_its_kind_is_failed_over_early():
    monitor = HeartbeatMonitor(HealthTimeouts())
    assert ticks_until(monitor, lambda: monitor.should_fail_over(True)) == 8
    assert ticks_until(monitor, lambda: monitor.should_fail_over(True), is_busy=False) is None
    assert ticks_until(monitor, lambda: monitor.should_fail_over(False)) is None


def test_a_false_alarm_doubles_the_silence_that_is_allowed_for_a_minute():
    monitor = HeartbeatMonitor(HealthTimeouts())
    monitor.record_false_alarm(now=100)
    for now, ticks in [(160, 15), (161, 8)]:
        monitor.forget_old_false_alarms(now)
        assert ticks_until(monitor, lambda: monitor.should_fail_over(True)) == ticks


def test_restart_delays_double_up_to_half_a_minute():
    backoff = RestartBackoff(HealthTimeouts())
    delays = [backoff.delay_after(CRASH, lifetime_seconds=1, generated_tokens=0) for _ in range(9)]
    assert delays == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]


@pytest.mark.parametrize(
    ("worker_exit", "lifetime_seconds", "generated_tokens", "delays"),
    [
        (CRASH, 1, 1, [0, 0.5]),
        (CRASH, 60, 0, [0, 0.5]),
        (WorkerExit.drained(), 1, 0, [0, 0]),
        (WorkerExit.node_unreachable("it was cut off"), 1, 1, [2, 4]),
    ],
    ids=["it generated", "it lived long", "it was drained", "its node is in doubt"],
)
def test_a_healthy_worker_ends_a_run_of_restart_delays(worker_exit, lifetime_seconds, generated_tokens, delays):
    backoff = RestartBackoff(HealthTimeouts())
    for _ in range(9):
        backoff.delay_after(CRASH, 1, 0)
    first = backoff.delay_after(worker_exit, lifetime_seconds, generated_tokens)
    assert [first, backoff.delay_after(CRASH, 1, 0)] == delays
