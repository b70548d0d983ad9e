from types import SimpleNamespace

from treadle.daemon.routing.worker_choice import SAME_SPEED_RATIO
from treadle.workers.runtime.watchdog import StepWatchdog


def test_a_speed_soon_gets_over_one_stalled_step_and_is_little_moved_by_another(monkeypatch):
    watchdog = StepWatchdog(SimpleNamespace(batch=SimpleNamespace(rows=SimpleNamespace(count=100))))

    def step(seconds):
        monkeypatch.setattr("treadle.workers.runtime.watchdog.perf_counter", iter([0, seconds]).__next__)
        with watchdog.watch_step():
            pass
        return watchdog.tokens_per_second

    speeds = [step(seconds) for seconds in (10, 0.1, 0.1, 10)]
    assert speeds[0] == 10
    assert min(speeds[2:]) * SAME_SPEED_RATIO > 1000
