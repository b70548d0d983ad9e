"""Gathers a worker's events into report frames, and decides when the next frame is due."""

from collections.abc import Callable, Iterable
from threading import Condition
from time import monotonic

from treadle.workers.protocol.events import GenerationEvent
from treadle.workers.protocol.frames import ReportFrame
from treadle.workers.protocol.page_store import StoreReply
from treadle.workers.protocol.requests import EngineRequest
from treadle.workers.protocol.status import WorkerStatus

# The interval between frames. A frame costs the machine a few milliseconds whatever it holds, and the daemon and the
# client a little more for each stream in it. On a shared machine that time is taken from the model.
FRAME_SECONDS = 0.04
FRAME_SECONDS_PER_STREAM = 0.003
MAX_FRAME_SECONDS = 0.1

BUSY_HEARTBEAT_SECONDS = 0.2  # A busy worker reports at least this often, so that its silence is soon noticed.


class ReportBuffer:
    """Holds events and the latest status between the engine's thread, which puts, and another, which takes.

    A first token, a finish or a change of state is due at once. Other events wait for the interval between frames.
    Those of a request that is not streamed make no frame due: they go with the next one, or with a heartbeat.
    """

    def __init__(self, status: WorkerStatus) -> None:
        # Whether a frame goes early rather than a step late. A pipeline's steps each have only a share of the streams.
        self.is_punctual = True
        self._changed = Condition()
        self._status = status
        self._events: dict[int, list[GenerationEvent]] = {}  # by request id
        self._streaming: set[int] = set()  # the requests that have had their first token
        self._unstreamed: set[int] = set()  # the requests whose clients take the whole answer at its end
        self._store_replies: list[StoreReply] = []
        self._is_due = False
        self._is_busy = False
        now = monotonic()
        self._taken_at = now
        self._put_at = now
        self._status_at = now

    def note_requests(self, requests: Iterable[EngineRequest]) -> None:
        """Learn of new requests, before any of their events."""
        with self._changed:
            self._unstreamed.update(request.id for request in requests if not request.is_streamed)

    def put(self, status: WorkerStatus, events: Iterable[GenerationEvent] = ()) -> None:
        """Replace the status, and add events."""
        with self._changed:
            if status.state != self._status.state:
                self._is_due = True
            self._status = status
            self._status_at = monotonic()
            self._add_events(events)

    def put_step(self, current_status: Callable[[], WorkerStatus], events: Iterable[GenerationEvent]) -> None:
        """Add a step's events. `current_status` is called only if a frame is due, or every `FRAME_SECONDS`."""
        with self._changed:
            self._add_events(events)
            if self._is_due or self._put_at >= self._status_at + FRAME_SECONDS:
                self._status = current_status()
                self._status_at = self._put_at

    def put_store_reply(self, reply: StoreReply) -> None:
        """Add a reply of the page store, which is due at once. Any thread may call this."""
        with self._changed:
            self._store_replies.append(reply)
            self._is_due = True
            self._changed.notify()

    def flush(self) -> None:
        """Make the events that are waiting due at once, since the next step may be a long one."""
        with self._changed:
            if self._events:
                self._is_due = True
                self._changed.notify()

    def discard_events(self) -> None:
        """Forget every request, since the engine that had them has been given up."""
        with self._changed:
            self._events.clear()
            self._streaming.clear()
            self._unstreamed.clear()

    def set_busy(self, is_busy: bool) -> None:
        """Say whether the worker has work. While it has, `take` waits at most `BUSY_HEARTBEAT_SECONDS`."""
        with self._changed:
            if is_busy and not self._is_busy:
                self._changed.notify()
            self._is_busy = is_busy

    def take(self, timeout_seconds: float) -> ReportFrame:
        """Wait until a frame or a heartbeat is due, or for the timeout, and return what there is."""
        with self._changed:
            if self._changed.wait_for(lambda: self._is_due or self._is_busy, timeout_seconds):
                self._changed.wait_for(lambda: self._is_due, min(timeout_seconds, BUSY_HEARTBEAT_SECONDS))
            status = self._status
            events, self._events = self._events, {}
            store_replies, self._store_replies = self._store_replies, []
            self._is_due = False
            self._taken_at = monotonic()
        return ReportFrame(status, tuple(map(GenerationEvent.joined, events.values())), tuple(store_replies))

    def _add_events(self, events: Iterable[GenerationEvent]) -> None:
        """Add events, and wake the taker if a frame is now due. The caller holds the lock."""
        for event in events:
            self._events.setdefault(event.request_id, []).append(event)
            if event.finish:
                self._streaming.discard(event.request_id)
                self._unstreamed.discard(event.request_id)
                self._is_due = True
            elif event.tokens and event.request_id not in self._streaming:
                self._streaming.add(event.request_id)
                self._is_due = True

        # Deciding here, and not on a timer, wakes the other thread once for each frame. If waiting for the next step
        # would overshoot the interval between frames, the frame is due now.
        now = monotonic()
        step_seconds = now - self._put_at if self.is_punctual else 0
        self._put_at = now
        frame_seconds = min(FRAME_SECONDS + FRAME_SECONDS_PER_STREAM * len(self._streaming), MAX_FRAME_SECONDS)
        has_news = not self._unstreamed.issuperset(self._events) or self._status.state == "loading"
        if has_news and now + step_seconds >= self._taken_at + frame_seconds:
            self._is_due = True
        if self._is_due:
            self._changed.notify()
