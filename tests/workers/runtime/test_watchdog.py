from threading import Event
from types import SimpleNamespace

from tests.support.models import write_tiny_model
from treadle.daemon.routing.worker_index import SAME_SPEED_RATIO
from treadle.workers.config.worker_config import WorkerConfig
from treadle.workers.engine.steps import StepTime
from treadle.workers.protocol.frames import CommandFrame, ReportFrame
from treadle.workers.runtime.command_handler import CommandHandler
from treadle.workers.runtime.watchdog import StepWatchdog
from treadle.workers.runtime.worker import Worker


def test_a_speed_soon_gets_over_one_stalled_step_and_is_little_moved_by_another():
    engine = SimpleNamespace()
    watchdog = StepWatchdog(engine)

    def step(seconds):
        engine.finished_step = StepTime(100, seconds)
        with watchdog.watch_step():
            pass
        return watchdog.tokens_per_second

    speeds = [step(seconds) for seconds in (10, 0.1, 0.1, 10)]
    assert speeds[0] == 10
    assert min(speeds[2:]) * SAME_SPEED_RATIO > 1000


def test_a_worker_that_hangs_in_a_command_fails_after_twenty_seconds_of_heartbeats(tmp_path, monkeypatch):
    entered, released = Event(), Event()

    def hang(_handler, _frame):
        entered.set()
        released.wait(60)
        return []

    monkeypatch.setattr(CommandHandler, "handle", hang)
    worker = Worker(WorkerConfig(str(write_tiny_model(tmp_path / "m.gguf")), 1, 64, 64, 1))
    worker.send(CommandFrame().pack())
    assert entered.wait(60)
    statuses = [ReportFrame.unpack(worker.receive(0)).status for _ in range(101)]  # Each counts as 0.2 s.
    released.set()
    worker.close()
    assert [status.state for status in statuses] == ["ready"] * 100 + ["failed"]
    assert statuses[-1].error == "it has hung between steps for 20 seconds"


def test_a_thread_that_gets_on_between_heartbeats_has_not_hung():
    watchdog = StepWatchdog(SimpleNamespace())
    for _ in range(300):
        with watchdog.sleeping():
            pass
        assert not watchdog.check_for_hang()
