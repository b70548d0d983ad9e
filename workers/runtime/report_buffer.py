"""Gathers a worker's events into reports."""

from collections.abc import Callable, Iterable
from threading import Condition
from time import monotonic

from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.frames import ReportFrame
from treadle.workers.protocol.status import WorkerStatus

# A frame is one packed report to the daemon.
# It costs the machine a few milliseconds whatever it holds, and the daemon and the client a little more for each
# stream in it. On a shared machine that time is taken from the model.
FRAME_SECONDS, SECONDS_A_STREAM, LONGEST_FRAME_SECONDS = 0.04, 0.003, 0.1
BUSY_HEARTBEAT_SECONDS = 0.2  # so that a busy worker's silence is soon noticed


class ReportBuffer:
    """The engine's thread puts, and another takes. A first token, an ending or a change of state is due at once."""

    def __init__(self, status: WorkerStatus) -> None:
        self._changed = Condition()
        self._status = status
        self._events: dict[int, GenerationEvent] = {}
        self._streaming: set[int] = set()
        self._is_due = self._is_busy = False
        self._taken_at = self._put_at = self._status_at = monotonic()

    def put(self, status: WorkerStatus, events: Iterable[GenerationEvent] = ()) -> None:
        with self._changed:
            self._is_due |= status.state != self._status.state
            self._status, self._status_at = status, monotonic()
            self._gather(events)

    def put_step(self, status: Callable[[], WorkerStatus], events: Iterable[GenerationEvent]) -> None:
        """Take a step's events. The status is worked out only when a frame is due, or it is a frame's time old."""
        with self._changed:
            self._gather(events)
            if self._is_due or self._put_at >= self._status_at + FRAME_SECONDS:
                self._status, self._status_at = status(), self._put_at

    def _gather(self, events: Iterable[GenerationEvent]) -> None:
        for event in events:
            earlier = self._events.get(event.request_id)
            self._events[event.request_id] = earlier.followed_by(event) if earlier else event
            if event.finish:
                self._streaming.discard(event.request_id)
                self._is_due = True
            elif event.tokens and event.request_id not in self._streaming:
                self._streaming.add(event.request_id)
                self._is_due = True
        # Deciding here, and not on a timer, wakes the other thread once for each frame. If the next step would
        # bring the wait to more than a frame's time, it is this one that sends.
        now = monotonic()
        step_seconds, self._put_at = now - self._put_at, now
        frame_seconds = min(FRAME_SECONDS + SECONDS_A_STREAM * len(self._streaming), LONGEST_FRAME_SECONDS)
        has_news = self._status.state == "loading" or bool(self._events)
        self._is_due |= has_news and now + step_seconds >= self._taken_at + frame_seconds
        if self._is_due:
            self._changed.notify()

    def hurry(self) -> None:
        """Send what there is, since the next step will be a long one."""
        with self._changed:
            if self._events:
                self._is_due = True
                self._changed.notify()

    def set_busy(self, is_busy: bool) -> None:
        with self._changed:
            if is_busy and not self._is_busy:
                self._changed.notify()
            self._is_busy = is_busy

    def take(self, timeout: float) -> ReportFrame:
        with self._changed:
            if self._changed.wait_for(lambda: self._is_due or self._is_busy, timeout):
                self._changed.wait_for(lambda: self._is_due, min(timeout, BUSY_HEARTBEAT_SECONDS))
            report = ReportFrame(self._status, tuple(self._events.values()))
            self._events, self._is_due, self._taken_at = {}, False, monotonic()
        return report
